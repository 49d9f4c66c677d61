"""What a JSON schema costs a full batch, and what the prefix cache saves in scoring.

    python -m benchmarks.structured [MODEL] [--rounds 3] [--requests 32]

The batch is 16 clients that send 32 requests, each 128 tokens in and 128 out. Free and constrained
runs take turns in one process. It fails unless cached scores equal cold ones.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from dataclasses import replace
from pydoc_data.topics import topics

from headrace import Engine, SamplingParams
from headrace.engine.params import Grammar

CLIENTS, REQUESTS, PROMPT, OUTPUT = 16, 32, 128, 128
CONTEXT, ENDING = 1000, 10

ITEM = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "count": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "count", "tags"],
    "additionalProperties": False,
}
SCHEMA = Grammar("json", json.dumps({"type": "array", "items": ITEM, "minItems": 100}))
FREE = SamplingParams(temperature=1, top_p=1, top_k=0, max_tokens=OUTPUT, ignore_eos=True)


class Prose:
    def __init__(self, engine: Engine) -> None:
        self._tokens = engine.tokenizer.encode("\n".join(topics.values()))
        self._random = random.Random(0)

    def passage(self, length: int) -> list[int]:
        start = self._random.randrange(len(self._tokens) - length)
        return self._tokens[start : start + length]


async def batch_speed(engine: Engine, prose: Prose, params: SamplingParams, requests: int) -> float:
    """Output tokens a second."""
    engine.flush_cache()
    waiting = [prose.passage(PROMPT) for _ in range(requests)]

    async def client() -> int:
        count = 0
        while waiting:
            async for output in engine.stream(waiting.pop(), replace(params, seed=len(waiting))):
                count += len(output.token_ids)
        return count

    began = time.perf_counter()
    tokens = sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))
    if tokens != requests * OUTPUT:
        sys.exit(f"only {tokens} of {requests * OUTPUT} tokens were generated")
    return tokens / (time.perf_counter() - began)


async def score(engine: Engine, prompt: list[int]) -> tuple[float, object]:
    """The seconds that it takes, and the scores."""
    began = time.perf_counter()
    generation = await engine.submit([prompt], SamplingParams(max_tokens=0, prompt_logprobs=1))
    (result,) = await generation.results()
    return time.perf_counter() - began, result.prompt.logprobs


async def scoring_times(engine: Engine, prose: Prose) -> tuple[float, float]:
    """Seconds to score one context and ending: cold, and after the context with another ending."""
    context = prose.passage(CONTEXT)
    prompt = context + prose.passage(ENDING)
    engine.flush_cache()
    cold, cold_scores = await score(engine, prompt)
    engine.flush_cache()
    await score(engine, context + prose.passage(ENDING))
    warm, warm_scores = await score(engine, prompt)
    if warm_scores != cold_scores:
        sys.exit("cached scores differ from cold ones")
    return cold, warm


async def measure(engine: Engine, rounds: int, requests: int) -> None:
    prose, constrained = Prose(engine), replace(FREE, grammar=SCHEMA)
    await (await engine.submit("Warm up.", replace(constrained, max_tokens=4))).results()

    speeds = [
        [await batch_speed(engine, prose, params, requests) for params in (FREE, constrained)]
        for _ in range(rounds)
    ]
    free, bound = map(statistics.median, zip(*speeds, strict=True))
    print(f"batch: {free:.0f} tokens/s free, {bound:.0f} under the schema: {bound / free:.0%}")

    times = [await scoring_times(engine, prose) for _ in range(rounds)]
    cold, warm = map(statistics.median, zip(*times, strict=True))
    print(f"scoring: {cold * 1e3:.0f} ms cold, {warm * 1e3:.0f} ms cached: {cold / warm:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=REQUESTS)
    arguments = parser.parse_args()
    with Engine(arguments.model, max_wait=600) as engine:
        asyncio.run(measure(engine, arguments.rounds, arguments.requests))


if __name__ == "__main__":
    main()
