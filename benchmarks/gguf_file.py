"""A GGUF file in Headrace, against llama.cpp's tools and against transformers.

    python -m benchmarks.gguf_file FILE [--llama-bin FOLDER] [--checks tokens start ...]

tokens      equal to llama-tokenize's, on prose, code, numbers and other scripts
perplexity  within 1% of llama-perplexity's, on the same tokens of Python's reference manual
logprobs    close to those of transformers in float32, which unpacks the file itself
start       the server is ready in 8 s, with a peak under the file's size plus a fifth plus 0.7 GB
"""

import argparse
import inspect
import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from benchmarks.serving import own_server
from headrace import Engine, SamplingParams
from headrace.engine.models.tokenizer import Tokenizer

PROSE = "\n".join(topics.values())
SNIPPETS = [
    *(
        "Größere Straßen, déjà vu, cafe\u0301.",
        "Привет, мир!",
        "我想在北京工作。",
        "こんにちは、世界",
    ),
    *("안녕하세요", "مرحبا بالعالم", "नमस्ते दुनिया", "ภาษาไทย", "🦙🚀 😶\u200d🌫️ ✅", "∑ x² ≤ ½ ①"),
    *("I'VE he's they'Re", "1234567.89 3..3 0x1F", "https://example.com/a?b=1", "camelCaseXMLName"),
    *("\n", "\r\n", "\n\n\n", "\t", " ", "  ", "     ", "\u00a0", "\u3000", "...", "=====", "/\n"),
]
MOST_LOGPROB_ERROR = 0.05  # the mean; the kernels round their inputs, and the cache is in bf16
MOST_PERPLEXITY_GAP = 0.01
MOST_SECONDS = 8.0


def run_llama(options: argparse.Namespace, tool: str, text: str, *arguments: str) -> str:
    with tempfile.NamedTemporaryFile(buffering=0) as prompt:
        prompt.write(text.encode())
        program = str(Path(options.llama_bin, tool))
        command = [program, "-m", options.file, "-f", prompt.name, "--no-escape", *arguments]
        done = subprocess.run(command, capture_output=True, check=True)
    return (done.stdout + b"\n" + done.stderr).decode(errors="replace")


def check_tokens(options: argparse.Namespace) -> bool:
    tokenizer, generator = Tokenizer(options.file), random.Random(0)
    markers = list(tokenizer.special_tokens.values())[:3]
    mixed = "".join(generator.choices(SNIPPETS + markers, k=1500))
    text = f"{PROSE[:20_000]}{mixed}{inspect.getsource(argparse)[:20_000]}."
    theirs = json.loads(run_llama(options, "llama-tokenize", text, "--ids").splitlines()[0])
    ours = tokenizer.encode(text)
    if ours == theirs:
        print(f"tokens: all {len(ours)} are equal")
        return True
    at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), -1)
    shown = [[tokenizer.decode([i]) for i in ids[at : at + 5]] for ids in (ours, theirs)]
    print(f"tokens: from number {at} on, ours are {shown[0]} and llama.cpp's {shown[1]}")
    return False


def score(options: argparse.Namespace, pieces: list[list[int]]) -> list[list[float]]:
    """The logprob of each token but the first."""
    with Engine(str(options.file), max_model_len=options.context + 1) as engine:
        results = engine.generate(pieces, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [[s.logprob for s in result.prompt.logprobs or () if s] for result in results]


def check_perplexity(options: argparse.Namespace) -> bool:
    """llama-perplexity scores the second half of each piece, and starts each with any BOS."""
    tokenizer, size = Tokenizer(options.file), options.context
    ids, bos = tokenizer.encode(PROSE)[: options.tokens // size * size], tokenizer.encode("")[:1]
    pieces = [bos + ids[at + len(bos) : at + size] for at in range(0, len(ids), size)]
    scores = [value for piece in score(options, pieces) for value in piece[size // 2 :]]
    ours = math.exp(-statistics.fmean(scores))
    sizes = ("-c", str(size), "-b", str(size), "--chunks", str(len(pieces)))
    threads = str(psutil.cpu_count())
    log = run_llama(options, "llama-perplexity", PROSE, *sizes, "-t", threads)
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])
    print(
        f"perplexity: {ours:.4f}, and {theirs:.4f} in llama.cpp ({ours / theirs - 1:+.2%}), "
        f"over {len(scores)} scored tokens of {len(ids)}"
    )
    return abs(ours / theirs - 1) <= MOST_PERPLEXITY_GAP


def check_logprobs(options: argparse.Namespace) -> bool:
    import torch
    import transformers

    ids = Tokenizer(options.file).encode(PROSE[:20_000])[: options.context]
    ours = torch.tensor(score(options, [ids])[0])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.file.parent, gguf_file=options.file.name, dtype=torch.float32
    )
    with torch.no_grad():
        table = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    errors = (ours - table[range(len(table)), ids[1:]]).abs()
    print(f"logprobs: off by {errors.mean():.4f} on average and {errors.max():.4f} at most")
    return bool(errors.mean() <= MOST_LOGPROB_ERROR)


def check_start(options: argparse.Namespace) -> bool:
    """The peak is the sum of each process's own, mapped pages included. It needs Linux."""
    began = time.perf_counter()
    with own_server([str(options.file)]):
        seconds = time.perf_counter() - began
        processes = psutil.Process().children(recursive=True)
        reports = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        peaks = [int(kib) * 1024 for text in reports for kib in re.findall(r"VmHWM:\s*(\d+)", text)]
    limit = options.file.stat().st_size * 1.2 + 0.7e9
    parts = " + ".join(f"{peak / 1e9:.2f}" for peak in peaks)
    print(f"start: ready in {seconds:.1f} s, with a peak of {parts} GB against {limit / 1e9:.2f}")
    return seconds <= MOST_SECONDS and sum(peaks) <= limit


CHECKS: dict[str, Callable[[argparse.Namespace], bool]] = {
    "start": check_start,
    "tokens": check_tokens,
    "perplexity": check_perplexity,
    "logprobs": check_logprobs,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=lambda name: Path(name).absolute())
    parser.add_argument("--llama-bin", default="", help="where llama.cpp's tools are; else PATH")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--tokens", type=int, default=4096, help="for perplexity")
    parser.add_argument("--context", type=int, default=512, help="tokens in each piece")
    options = parser.parse_args()
    passed = [CHECKS[name](options) for name in options.checks]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
