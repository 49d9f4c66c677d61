"""Perplexity with int8 or FP8 against bf16, on prose from Python's reference manual.

    python -m benchmarks.perplexity [MODEL] [--tokens 10000] [--variants fp8 fp8-cache fp8-both]

It fails if a variant is more than 2% worse. FP8 runs on the reference backend unless
--backend cuda is given.
"""

import argparse
import math
import statistics
import sys
from pydoc_data.topics import topics
from typing import Any

from headrace import Engine, SamplingParams

MOST_LOSS = 0.02
VARIANTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
    "fp8-both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def perplexity(options: argparse.Namespace, variant: str) -> float:
    backend = options.backend or ("cpu" if options.variants == ["int8"] else "reference")
    with Engine(options.model, backend=backend, **VARIANTS[variant]) as engine:
        text = "\n".join(topics.values())
        ids = engine.tokenizer.encode(text, add_special_tokens=False)[: options.tokens]
        pieces = [ids[at : at + options.context] for at in range(0, len(ids), options.context)]
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        results = [result for piece in pieces for result in engine.generate([piece], scoring)]
    scores = [s.logprob for result in results for s in result.prompt.logprobs or () if s]
    value = math.exp(-statistics.fmean(scores))
    label = f"{variant} on {engine.backend.instruction_set}"
    print(f"{label}: perplexity {value:.4f} over {len(scores)} scored tokens", flush=True)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=10_000)
    parser.add_argument("--context", type=int, default=1000, help="tokens in each piece")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["int8"])
    parser.add_argument("--backend", choices=["cpu", "cuda", "reference"])
    options = parser.parse_args()
    plain, losses = perplexity(options, "bf16"), []
    for variant in options.variants:
        losses.append(perplexity(options, variant) / plain - 1)
        print(f"{variant} against bf16: {losses[-1]:+.2%}", flush=True)
    sys.exit(max(losses) > MOST_LOSS)


if __name__ == "__main__":
    main()
