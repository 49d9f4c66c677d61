"""How much a long prompt holds up running streams, and how much they hold up its first token.

    python -m benchmarks.stall http://127.0.0.1:8000

Each round sends the long prompt alone, then another one among the streams.
"""

import argparse
import asyncio
import random
import statistics
import sys
from collections.abc import Iterator
from itertools import pairwise

from headrace.app.loadtest.bodies import Bodies, Body
from headrace.app.loadtest.client import Client, Sample
from headrace.app.loadtest.errors import LoadTestError
from headrace.app.loadtest.results import Workload

STREAM_PROMPT = 32


def series(model: str, prompt: int, output: int) -> Iterator[Body]:
    workload = Workload(
        input_tokens=prompt,
        output_tokens=output,
        extra_body={"temperature": 0},
        seed=random.getrandbits(32),  # so that no prompt is in the server's cache
    )
    return Bodies(workload, model).series()


async def served(client: Client, body: Body) -> Sample:
    sample = await client.send(body, trace=True)
    if sample.outcome != "succeeded":
        raise LoadTestError(sample.cause)
    return sample


async def one_round(client: Client, model: str, args: argparse.Namespace) -> dict[str, float]:
    def start_streams(tokens: int) -> asyncio.Future[list[Sample]]:
        bodies = series(model, STREAM_PROMPT, tokens)
        return asyncio.gather(*(served(client, next(bodies)) for _ in range(args.streams)))

    long_prompts = series(model, args.prompt_tokens, 1)
    alone = await served(client, next(long_prompts))
    # Streams of a few tokens show how long these take to be under way.
    lead_time = 2 * max(sample.latency for sample in await start_streams(8))

    async def interrupt() -> Sample:
        await asyncio.sleep(lead_time)
        return await served(client, next(long_prompts))

    among, streams = await asyncio.gather(interrupt(), start_streams(args.stream_tokens))
    answered = among.token_times[0]
    arrived = answered - among.latency
    if not all(s.token_times[0] < arrived and answered < s.token_times[-1] for s in streams):
        raise LoadTestError("the streams did not span the long prompt: raise --stream-tokens")

    gaps = [later - earlier for s in streams for earlier, later in pairwise(s.token_times)]
    chunks = sum(len(stream.token_times) for stream in streams)
    return {
        "longest gap in a stream, ms": 1e3 * max(gaps),
        "median gap, ms": 1e3 * statistics.median(gaps),
        "first token alone, ms": 1e3 * alone.latency,
        "first token among streams, ms": 1e3 * among.latency,
        "among streams / alone": among.latency / alone.latency,
        "chunks per token": chunks / (args.streams * args.stream_tokens),
    }


async def run(args: argparse.Namespace) -> None:
    async with Client(args.url) as client:
        model = await client.first_model()
        await served(client, next(series(model, STREAM_PROMPT, 4)))
        rounds = [await one_round(client, model, args) for _ in range(args.rounds)]
    print(f"{model}: {args.prompt_tokens} tokens among {args.streams} streams")
    print(f"{'':32}{'median':>10}{'lowest':>10}{'highest':>10}")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name:32}{statistics.median(values):10.2f}{min(values):10.2f}{max(values):10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--stream-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    try:
        asyncio.run(run(parser.parse_args()))
    except LoadTestError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
