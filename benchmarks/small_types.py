"""GGUF files in small types: memory against the file, and speed against llama-server.

    python -m benchmarks.small_types IQ4_XS.gguf Q3_K_M.gguf IQ3_S.gguf [--llama-bin FOLDER]

memory  loading the model adds at most 1.15 times the file to the process
single  at least 1.5 times llama-server's tokens a second, or 1.2 times for a file in IQ3_S
batch   at least 2.5 times

`python -m benchmarks.gguf_file FILE --checks perplexity` compares a file's perplexity.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.compare import OURS, cell, hardware, measure, ratio
from benchmarks.serving import own_server

MOST_MEMORY = 1.15
LEAST_SPEEDUPS = {"single": 1.5, "batch": 2.5}
LEAST_SINGLE_IN_IQ3_S = 1.2


def load(file: Path) -> tuple[int, str | None]:
    """The bytes that its weights add to a new process, and the type that it says it has."""
    import torch

    from headrace.engine.backends.cpu.startup import create_backend
    from headrace.engine.models.loader import load_model, open_checkpoint
    from headrace.engine.options import EngineOptions

    options, process = EngineOptions(model=str(file)), psutil.Process()
    open_checkpoint(options)  # so that what it imports is not counted
    backend = create_backend(torch.bfloat16, psutil.cpu_count() or 1, None)
    before = process.memory_info().rss
    model = load_model(options, backend)
    return process.memory_info().rss - before, model.info.precision


def report(name: str, figures: str, met: bool) -> bool:
    print(f"  {name}: {figures}: {'met' if met else 'missed'}", flush=True)
    return met


def check(file: Path, options: argparse.Namespace) -> bool:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        grown, kind = pool.submit(load, file).result()
    share = grown / file.stat().st_size
    print(f"{file.name}, {kind}")
    met = [report("memory", f"{share:.3f} times the file", share <= MOST_MEMORY)]
    targets = LEAST_SPEEDUPS | ({"single": LEAST_SINGLE_IN_IQ3_S} if kind == "IQ3_S" else {})
    peer = [str(Path(options.llama_bin, "llama-server")), "-m", str(file)]
    flags = ["-t", str(psutil.cpu_count()), "-np", "16", "-c", "8192", "-fa", "on"]
    with (
        own_server([str(file), "--max-wait", "600"]) as ours,
        own_server(flags, peer, ready_path="/health") as theirs,
    ):
        for workload, least in targets.items():
            row = measure({OURS: ours, "llama-server": theirs}, workload, options.rounds)
            speeds, times = " against ".join(map(cell, row.values())), ratio(row) or 0
            figures = f"{speeds} tokens a second, {times:.2f} times, for a target of {least}"
            met.append(report(workload, figures, times >= least))
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=lambda name: Path(name).absolute())
    parser.add_argument("--llama-bin", default="", help="where llama.cpp's tools are; else PATH")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(hardware())
    passed = [check(file, options) for file in options.files]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
