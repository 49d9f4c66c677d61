"""Runs one windowed session far past the model's context, on the prose of Python's own manual.

It checks that the cache stays bounded, that late turns cost what early ones did, and that the
perplexity at the end is that of recomputing the same sinks and window afresh.

    python -m benchmarks.long_session
"""

import argparse
import asyncio
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pydoc_data.topics import topics

from headrace.engine.frontend.engine import Engine
from headrace.engine.inputs import Caller
from headrace.engine.outputs import Result
from headrace.engine.params import SamplingParams

COMPARED_TURNS = 10
TIME_TOLERANCE = 0.10
PERPLEXITY_TOLERANCE = 0.03


@dataclass(frozen=True)
class Turn:
    seconds: float
    logprobs: list[float]
    history_tokens: int
    cached_tokens: int
    cached_bytes: int


def read_prose(engine: Engine, count: int) -> list[int]:
    # Some topics quote others whole, and a repeat is too easy to predict.
    paragraphs = (part for text in topics.values() for part in text.split("\n\n"))
    token_ids = engine.tokenizer.encode("\n\n".join(dict.fromkeys(paragraphs)))
    if len(token_ids) < count:
        sys.exit(f"the manual has only {len(token_ids)} tokens")
    return token_ids[:count]


def scores(result: Result) -> list[float]:
    return [score.logprob for score in result.prompt.logprobs or () if score]


async def run_session(engine: Engine, prose: list[int], args: argparse.Namespace) -> list[Turn]:
    sessions, turns = engine.sessions, []
    session = (await sessions.create(sink_tokens=args.sinks, window_tokens=args.window)).id
    for start in range(0, len(prose), args.turn):
        began = time.perf_counter()
        token_ids = prose[start : start + args.turn]
        generation = await sessions.append(session, token_ids, Caller(), prompt_logprobs=0)
        (result,) = await generation.results()
        seconds, info = time.perf_counter() - began, await sessions.info(session)
        turns.append(
            Turn(
                seconds, scores(result), info.history_tokens, info.cached_tokens, info.cached_bytes
            )
        )
    await sessions.close(session)
    return turns


async def score_afresh(engine: Engine, prose: list[int], args: argparse.Namespace) -> list[float]:
    """Each prompt is the sinks and the window of its last token, and scores `stride` tokens."""
    params, logprobs = SamplingParams(max_tokens=0, prompt_logprobs=0), []
    for start in range(len(prose) - args.scored, len(prose), args.stride):
        end = min(start + args.stride, len(prose))
        prompt = prose[: args.sinks] + prose[end - 1 - args.window : end]
        (result,) = await (await engine.submit([prompt], params)).results()
        logprobs += scores(result)[start - end :]
    return logprobs


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def report(claim: str, holds: bool) -> bool:
    print(f"{'ok  ' if holds else 'MISS'} {claim}")
    return holds


def check_cache(turns: list[Turn], bound: int) -> bool:
    tokens = max(turn.cached_tokens for turn in turns)
    half = len(turns) // 2
    first, second = (max(t.cached_bytes for t in part) for part in (turns[:half], turns[half:]))
    return report(
        f"cache: at most {tokens} tokens (bound {bound}); at most {first / 2**20:.1f} MiB in the "
        f"first half of the run, {second / 2**20:.1f} MiB in the second",
        tokens <= bound,
    )


def check_time(turns: list[Turn], args: argparse.Namespace) -> bool:
    full = [
        turn.seconds
        for turn in turns
        if turn.history_tokens - args.turn >= args.sinks + args.window
        and len(turn.logprobs) == args.turn
    ]
    count = min(COMPARED_TURNS, len(full) // 2)
    early, late = statistics.median(full[:count]), statistics.median(full[-count:])
    return report(
        f"turn of {args.turn} tokens, median of {count}: {early * 1e3:.0f} ms early, "
        f"{late * 1e3:.0f} ms late ({late / early - 1:+.1%})",
        late <= early * (1 + TIME_TOLERANCE),
    )


def check_perplexity(turns: list[Turn], afresh: list[float]) -> bool:
    kept = perplexity([logprob for turn in turns for logprob in turn.logprobs][-len(afresh) :])
    change = kept / perplexity(afresh) - 1
    return report(
        f"perplexity of the last {len(afresh)} tokens: {kept:.3f} in the session, "
        f"{perplexity(afresh):.3f} afresh ({change:+.1%})",
        abs(change) <= PERPLEXITY_TOLERANCE,
    )


async def measure(engine: Engine, args: argparse.Namespace) -> bool:
    prose = read_prose(engine, args.tokens)
    print(
        f"{args.model}: {len(prose)} tokens, context {engine.info.context_length}, "
        f"{args.sinks} sinks, window {args.window}"
    )
    turns = await run_session(engine, prose, args)
    checks = [check_cache(turns, args.sinks + args.window), check_time(turns, args)]
    checks.append(check_perplexity(turns, await score_afresh(engine, prose, args)))
    return all(checks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tokens", type=int, default=25_000)
    parser.add_argument("--sinks", type=int, default=4)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--turn", type=int, default=250, help="tokens appended at a time")
    parser.add_argument("--scored", type=int, default=2048, help="last tokens, for perplexity")
    parser.add_argument(
        "--stride", type=int, default=16, help="tokens scored by each fresh window; 1 is exact"
    )
    args = parser.parse_args()
    if args.tokens <= args.sinks + args.window + max(args.scored, 4 * args.turn):
        parser.error("--tokens must pass the sinks and window by --scored, and by four turns")
    with Engine(args.model, backend=args.backend) as engine:
        sys.exit(0 if asyncio.run(measure(engine, args)) else 1)


if __name__ == "__main__":
    main()
