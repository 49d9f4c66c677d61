"""A GGUF file in Headrace, against llama.cpp's tools and against transformers.

    python -m benchmarks.gguf_file FILE [--llama-bin FOLDER] [--checks tokens start ...]

tokens      equal to llama-tokenize's, on prose, code, numbers and other scripts
perplexity  on Python's reference manual: within 1% of llama-perplexity's, either way, on the file
            as it is and on its weights widened to F16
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
from headrace.engine.checkpoints.tokenizer import Tokenizer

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
# On average. Unless float32 is asked for, the CPU's kernels round their inputs to 8 bits.
MOST_LOGPROB_ERRORS = {"float32": 1e-3, "auto": 0.1}
MOST_PERPLEXITY_GAP = 0.01
MOST_SECONDS = 8.0


def run_llama(
    options: argparse.Namespace, tool: str, file: Path, text: str, *arguments: str
) -> str:
    with tempfile.NamedTemporaryFile(buffering=0) as prompt:
        prompt.write(text.encode())
        program = str(Path(options.llama_bin, tool))
        command = [program, "-m", str(file), "-f", prompt.name, "--no-escape", *arguments]
        done = subprocess.run(command, capture_output=True, check=True)
    return (done.stdout + b"\n" + done.stderr).decode(errors="replace")


def check_tokens(options: argparse.Namespace) -> bool:
    tokenizer, generator = Tokenizer(options.file), random.Random(0)
    markers = list(tokenizer.special_tokens.values())[:3]
    mixed = "".join(generator.choices(SNIPPETS + markers, k=1500))
    text = f"{PROSE[:20_000]}{mixed}{inspect.getsource(argparse)[:20_000]}."
    theirs = json.loads(
        run_llama(options, "llama-tokenize", options.file, text, "--ids").splitlines()[0]
    )
    ours = tokenizer.encode(text)
    if ours == theirs:
        print(f"tokens: all {len(ours)} are equal")
        return True
    at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), -1)
    shown = [[tokenizer.decode([i]) for i in ids[at : at + 5]] for ids in (ours, theirs)]
    print(f"tokens: from number {at} on, ours are {shown[0]} and llama.cpp's {shown[1]}")
    return False


def score(
    options: argparse.Namespace, pieces: list[list[int]], dtype: str = "auto"
) -> list[list[float]]:
    """The logprob of each token but the first."""
    with Engine(str(options.file), max_model_len=options.context + 1, dtype=dtype) as engine:
        results = engine.generate(pieces, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [[s.logprob for s in result.prompt.logprobs or () if s] for result in results]


def perplexity(options: argparse.Namespace) -> float:
    """llama-perplexity scores the second half of each piece, and starts each with any BOS."""
    tokenizer, size = Tokenizer(options.file), options.context
    ids, bos = tokenizer.encode(PROSE)[: options.tokens // size * size], tokenizer.encode("")[:1]
    pieces = [bos + ids[at + len(bos) : at + size] for at in range(0, len(ids), size)]
    scores = [value for piece in score(options, pieces) for value in piece[size // 2 :]]
    ours = math.exp(-statistics.fmean(scores))
    print(f"perplexity: {ours:.4f}, over {len(scores)} scored tokens of {len(ids)}", flush=True)
    return ours


def check_perplexity(options: argparse.Namespace) -> bool:
    ours, gaps = perplexity(options), []
    for label, measure in (("as it is", llama_perplexity), ("in F16", llama_perplexity_in_f16)):
        theirs = measure(options, options.file)
        gaps.append(ours / theirs - 1)
        verdict = "met" if abs(gaps[-1]) <= MOST_PERPLEXITY_GAP else "missed"
        print(f"  llama.cpp on the file {label}: {theirs:.4f}; ours is {gaps[-1]:+.2%}: {verdict}")
    # A lower perplexity is no better a sign: a token that can see ahead lowers it too.
    return max(map(abs, gaps)) <= MOST_PERPLEXITY_GAP


def llama_perplexity(options: argparse.Namespace, file: Path) -> float:
    size, pieces = str(options.context), str(options.tokens // options.context)
    arguments = ("-c", size, "-b", size, "--chunks", pieces, "-t", str(psutil.cpu_count()))
    log = run_llama(options, "llama-perplexity", file, PROSE, *arguments)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])


def llama_perplexity_in_f16(options: argparse.Namespace, file: Path) -> float:
    """The same weights, widened, so that llama.cpp does not round their inputs to 8 bits."""
    with tempfile.TemporaryDirectory() as folder:
        wide, program = Path(folder, "f16.gguf"), Path(options.llama_bin, "llama-quantize")
        command = [str(program), "--allow-requantize", str(file), str(wide), "F16"]
        subprocess.run(command, capture_output=True, check=True)
        return llama_perplexity(options, wide)


def check_logprobs(options: argparse.Namespace) -> bool:
    import torch
    import transformers

    ids = Tokenizer(options.file).encode(PROSE[:20_000])[: options.context // 2]
    ours = {dtype: torch.tensor(score(options, [ids], dtype)[0]) for dtype in MOST_LOGPROB_ERRORS}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.file.parent, gguf_file=options.file.name, dtype=torch.float32
    )
    with torch.no_grad():
        table = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    errors = {dtype: (own - table[range(len(table)), ids[1:]]).abs() for dtype, own in ours.items()}
    for dtype, own in errors.items():
        print(
            f"logprobs, dtype {dtype}: off by {own.mean():.2g} on average, {own.max():.2g} at most"
        )
    return all(errors[dtype].mean() <= most for dtype, most in MOST_LOGPROB_ERRORS.items())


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
    parser.add_argument("--tokens", type=int, default=3072, help="for perplexity")
    parser.add_argument("--context", type=int, default=512, help="tokens in each piece")
    options = parser.parse_args()
    passed = [CHECKS[name](options) for name in options.checks]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
