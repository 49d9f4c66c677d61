"""What share of this CPU's limit the server reaches on SmolLM2-135M-Instruct. Needs g++.

    python -m benchmarks.limit [--rounds 3]

At the limit, prefill runs at the peak rate of float32 multiply-adds, decode at the slower of
that peak and the memory's bandwidth, and nothing else takes any time.
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

import uvloop

from benchmarks.host import Workload, closed_loop
from benchmarks.serving import own_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BODY, HEAD = 106.2e6, 28.3e6  # weights
TOKEN_BYTES = 30 * 2 * 3 * 64 * 2  # layers, keys and values, KV heads, head size, bfloat16
PAIR_FLOPS = 30 * 4 * 576  # of a query and a key
WORKLOADS = {
    "single": Workload(1, 3, 128, 128),
    "batch": Workload(16, 32, 128, 128),
    "logprobs": Workload(16, 32, 128, 128, {"temperature": 0.8, "top_p": 0.95, "logprobs": 5}),
    "long": Workload(4, 8, 1024, 32),
    "prefix": Workload(8, 24, 32, 64, shared=1024),
}


def limit(load: Workload, bandwidth: float, flops: float) -> float:
    """Output tokens a second."""

    def prefill_flops(tokens: int, before: int) -> float:
        return tokens * (2 * BODY + PAIR_FLOPS * (before + tokens / 2))

    own = load.prompt + load.output / 2  # a sequence's mean length, without the shared part
    step_bytes = 2 * (BODY + HEAD) + TOKEN_BYTES * (load.shared + load.clients * own)
    step_flops = load.clients * (2 * (BODY + HEAD) + PAIR_FLOPS * (load.shared + own))
    steps = load.requests / load.clients * (load.output - 1)
    prefill = prefill_flops(load.shared, 0) + load.requests * prefill_flops(
        load.prompt, load.shared
    )
    seconds = prefill / flops + steps * max(step_bytes / bandwidth, step_flops / flops)
    return load.requests * load.output / seconds


def build_probe(folder: Path) -> Path:
    """A program that prints this machine's bytes and float32 operations a second."""
    probe, source = folder / "ceilings", Path(__file__).with_name("ceilings.cpp")
    subprocess.run(["g++", "-O3", "-march=native", "-fopenmp", source, "-o", probe], check=True)
    return probe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as folder, own_server([MODEL]) as url:
        probe = build_probe(Path(folder))
        uvloop.run(closed_loop(url, Workload(2, 2, 16, 4)))
        print("| workload | GB/s | GFLOP/s | share |\n| --- | ---: | ---: | ---: |")
        for name, load in WORKLOADS.items():
            measured = []
            for _ in rounds:  # the ceilings each time, since a shared machine's drift
                bandwidth, flops = map(float, subprocess.check_output(probe).split())
                rate, _ = uvloop.run(closed_loop(url, load))
                measured.append(
                    (bandwidth / 1e9, flops / 1e9, rate / limit(load, bandwidth, flops))
                )
            read, arithmetic, share = map(statistics.median, zip(*measured, strict=True))
            print(f"| {name} | {read:.0f} | {arithmetic:.0f} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
