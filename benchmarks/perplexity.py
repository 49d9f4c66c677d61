"""Perplexity with int8 weights against bf16, on prose from Python's reference manual.

    python -m benchmarks.perplexity [MODEL] [--tokens 10000]

It fails if int8 is more than 2% worse.
"""

import argparse
import math
import statistics
import sys
from pydoc_data.topics import topics

from headrace import Engine, SamplingParams

MOST_LOSS = 0.02


def perplexity(options: argparse.Namespace, quantization: str | None) -> float:
    with Engine(options.model, backend="cpu", quantization=quantization) as engine:
        text = "\n".join(topics.values())
        ids = engine.tokenizer.encode(text, add_special_tokens=False)[: options.tokens]
        pieces = [ids[at : at + options.context] for at in range(0, len(ids), options.context)]
        scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
        results = [result for piece in pieces for result in engine.generate([piece], scoring)]
    scores = [s.logprob for result in results for s in result.prompt.logprobs or () if s]
    value = math.exp(-statistics.fmean(scores))
    label = f"{quantization or 'bf16'} on {engine.backend.instruction_set}"
    print(f"{label}: perplexity {value:.4f} over {len(scores)} scored tokens", flush=True)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=10_000)
    parser.add_argument("--context", type=int, default=1000, help="tokens in each piece")
    options = parser.parse_args()
    plain = perplexity(options, None)
    loss = perplexity(options, "int8") / plain - 1
    print(f"int8 against bf16: {loss:+.2%}")
    sys.exit(loss > MOST_LOSS)


if __name__ == "__main__":
    main()
