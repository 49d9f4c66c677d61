"""GGUF files in small types, against their own size and against llama.cpp's tools.

    python -m benchmarks.small_types IQ4_XS.gguf Q3_K_M.gguf IQ3_S.gguf [--llama-bin FOLDER]

memory      loading the model adds at most 1.15 times the file to the process
perplexity  on Python's reference manual: at most 1% above llama-perplexity's
speed       `single` has at least 1.5 times llama-server's tokens a second, or 1.2 times for a file
            in IQ3_S, and `batch` 2.5 times
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
from gguf import LlamaFileType

from benchmarks.compare import OURS, WORKLOADS, cell, hardware, measure, ratio
from benchmarks.gguf_file import MOST_PERPLEXITY_GAP, llama_perplexity, perplexity
from benchmarks.serving import own_server
from headrace.engine.checkpoints.gguf.container import read_model

MOST_MEMORY = 1.15
LEAST_SPEEDUPS = {"single": 1.5, "batch": 2.5}
LEAST_SINGLE_IN_IQ3_S = 1.2


def load(file: Path) -> int:
    """The bytes that its weights add to a new process."""
    import torch

    from headrace.engine.backends.cpu.startup import create_backend
    from headrace.engine.models.loader import load_model, open_checkpoint
    from headrace.engine.options import EngineOptions

    options, process = EngineOptions(model=str(file)), psutil.Process()
    open_checkpoint(options)  # so that what it imports is not counted
    backend = create_backend(torch.bfloat16, psutil.cpu_count() or 1, None)
    before = process.memory_info().rss
    model = load_model(options, backend)
    grown: int = process.memory_info().rss - before
    del model  # only now
    return grown


def report(name: str, figures: str, met: bool) -> bool:
    print(f"  {name}: {figures}: {'met' if met else 'missed'}", flush=True)
    return met


def check_memory(options: argparse.Namespace) -> bool:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        share = pool.submit(load, options.file).result() / options.file.stat().st_size
    return report("memory", f"{share:.3f} times the file", share <= MOST_MEMORY)


def check_perplexity(options: argparse.Namespace) -> bool:
    ours, theirs = perplexity(options), llama_perplexity(options, options.file)
    gap = ours / theirs - 1
    return report("perplexity", f"{gap:+.2%} from {theirs:.4f}", gap <= MOST_PERPLEXITY_GAP)


def check_speed(options: argparse.Namespace) -> bool:
    file, targets, met = options.file, dict(LEAST_SPEEDUPS), []
    if read_model(file).metadata.get("general.file_type") == LlamaFileType.MOSTLY_IQ3_S:
        targets["single"] = LEAST_SINGLE_IN_IQ3_S
    peer = [str(Path(options.llama_bin, "llama-server")), "-m", str(file)]
    flags = ["-t", str(psutil.cpu_count()), "-np", "16", "-c", "8192", "-fa", "on"]
    with (
        own_server([str(file), "--max-wait", "600"]) as ours,
        own_server(flags, peer, ready_path="/health") as theirs,
    ):
        for workload, least in targets.items():
            changes = ["--requests", str(WORKLOADS[workload][0])] if options.short else []
            row = measure({OURS: ours, "llama-server": theirs}, workload, options.rounds, *changes)
            speeds, times = " against ".join(map(cell, row.values())), ratio(row) or 0
            figures = f"{speeds} tokens a second, {times:.2f} times, for a target of {least}"
            met.append(report(workload, figures, times >= least))
    return all(met)


CHECKS = {"memory": check_memory, "perplexity": check_perplexity, "speed": check_speed}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=lambda name: Path(name).absolute())
    parser.add_argument("--llama-bin", default="", help="where llama.cpp's tools are; else PATH")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--tokens", type=int, default=3072, help="for perplexity")
    parser.add_argument("--context", type=int, default=512, help="tokens in each piece")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--short", action="store_true", help="one request for each client")
    options, passed = parser.parse_args(), []
    print(hardware())
    for file in options.files:
        print(file.name)
        options.file = file
        passed += [CHECKS[name](options) for name in options.checks]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
