"""Whether mixed requests, some of them abandoned, leak cache blocks or memory.

    python -m benchmarks.soak

It starts a server with a cache so small that sequences are preempted and prefixes evicted. The exit
status is 1 if a block is still held at the end, memory has not levelled off, or a reply was wrong.
"""

import argparse
import asyncio
import random
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import aiohttp
import uvloop

from benchmarks.serving import own_server, read_metrics

SERVE_FLAGS = "--kv-cache-tokens 384 --responses-store-bytes 262144 --log-level warning"
LEAVING_SHARE = 0.25
LEVEL_MIB = 8  # the most that RSS may grow over the second half
CHECKPOINTS = 10
WORDS = "river stone light wind field song road star house tree water night".split()  # noqa: SIM905
COMPLETIONS, CHAT, SESSIONS = "/v1/completions", "/v1/chat/completions", "/v1/sessions"

Body = dict[str, Any]


def mixed_request(rng: random.Random) -> tuple[str, Body, int]:
    """A path, a body, and the status that it should get."""
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))
    shared = " ".join([rng.choice(WORDS[:3])] * 40)
    messages = [{"role": "user", "content": text}]
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": rng.sample(WORDS, 3)}}}
    tools = [{"type": "function", "function": {"name": "clock"}}]
    kinds: list[tuple[float, str, Body, int]] = [
        (30, COMPLETIONS, {"prompt": text}, 200),
        (8, COMPLETIONS, {"prompt": f"{shared} {text}"}, 200),
        (0.3, COMPLETIONS, {"prompt": text, "max_tokens": 60, "ignore_eos": True}, 200),
        (1, COMPLETIONS, {"prompt": text, "n": 16, "max_tokens": 2}, 200),  # forces preemptions
        (4, COMPLETIONS, {"prompt": text, "n": 3, "logprobs": 3, "stop": ["e "]}, 200),
        (2, COMPLETIONS, {"prompt": text, "n": 2, "use_beam_search": True}, 200),
        (4, COMPLETIONS, {"prompt": [text, "a"], "echo": True, "logprobs": 1}, 200),
        (8, CHAT, {"messages": messages}, 200),
        (3, CHAT, {"messages": messages, "response_format": schema}, 200),
        (0.5, CHAT, {"messages": messages, "tools": tools, "tool_choice": "required"}, 200),
        (2, "/v1/responses", {"input": text, "max_output_tokens": 4}, 200),
        (2, "/v1/messages", {"messages": messages}, 200),
        (3, "/v1/embeddings", {"input": text}, 200),
        (3, SESSIONS, {"text": text}, 200),
        (3, "/tokenize", {"prompt": text}, 200),
        (2, COMPLETIONS, {"prompt": [-1]}, 400),
        (2, COMPLETIONS, {"prompt": shared * 20}, 400),
    ]
    ((_, path, body, status),) = rng.choices(kinds, [kind[0] for kind in kinds])
    return path, {"max_tokens": rng.randint(1, 6), "stream": rng.random() < 0.5} | body, status


class Soak:
    def __init__(self, url: str, http: aiohttp.ClientSession, args: argparse.Namespace) -> None:
        self.url, self.http, self.args = url, http, args
        self.rng = random.Random(args.seed)
        self.outcomes: Counter[str] = Counter()
        self.resident: list[float] = []  # MiB, at each checkpoint
        self.usual_seconds = 0.1  # of a request
        self.started = time.perf_counter()

    async def client(self, turns: Iterator[int]) -> None:
        for _ in turns:
            outcome = await self.request()
            self.outcomes[outcome] += 1
            if (ended := self.outcomes.total()) % (self.args.requests // CHECKPOINTS) == 0:
                metrics = await read_metrics(self.url)
                self.resident.append(metrics["process_resident_memory_bytes"] / 2**20)
                seconds = time.perf_counter() - self.started
                print(f"{ended:9}{seconds:9.0f}{self.resident[-1]:10.1f}", flush=True)

    async def request(self) -> str:
        path, body, status = mixed_request(self.rng)
        leaves = self.rng.random() < LEAVING_SHARE
        patience = self.rng.uniform(0.001, self.usual_seconds) if leaves else None
        if path != SESSIONS:
            return await self.post(path, body, status, patience)
        async with self.http.post(SESSIONS, json={}) as reply:
            session = f"{SESSIONS}/{(await reply.json())['id']}"
        outcome = await self.post(f"{session}/append", body, status, None)
        if outcome == "served":
            outcome = await self.post(f"{session}/generate", body, status, patience)
        for _ in range(50):
            async with self.http.delete(session) as reply:
                if reply.status != 409:
                    break
            await asyncio.sleep(0.1)  # busy until the server has seen its client leave
        return outcome if reply.ok else f"WRONG: {reply.status} from deleting a session"

    async def post(self, path: str, body: Body, status: int, patience: float | None) -> str:
        start = time.perf_counter()
        try:
            async with asyncio.timeout(patience), self.http.post(path, json=body) as reply:
                content = await reply.read()
        except TimeoutError:
            return "abandoned" if patience else f"WRONG: no reply from {path}"
        except aiohttp.ClientError as error:
            return f"WRONG: {type(error).__name__} from {path}"
        if reply.status == 503:
            return "refused for load"
        if reply.status != status or (status == 200 and b'"error":{' in content):
            return f"WRONG: {reply.status} from {path}: {content[-200:]!r}"
        self.usual_seconds += 0.02 * (time.perf_counter() - start - self.usual_seconds)
        return "served" if status == 200 else "invalid, and told so"


async def settled_metrics(url: str) -> dict[str, float]:
    """An abandoned request's blocks return when the step in flight has ended."""
    await asyncio.sleep(2)
    return await read_metrics(url)


async def run(url: str, args: argparse.Namespace) -> list[str]:
    """Returns what went wrong."""
    print(f"{'requests':>9}{'seconds':>9}{'RSS, MiB':>10}")
    async with aiohttp.ClientSession(url) as http:
        soak, turns = Soak(url, http, args), iter(range(args.requests))
        await asyncio.gather(*(soak.client(turns) for _ in range(args.clients)))
    metrics = await settled_metrics(url)
    growth = soak.resident[-1] - soak.resident[len(soak.resident) // 2 - 1]
    held = ("kv_cache_used_blocks", "running_sequences", "waiting_sequences", "sessions")
    totals = ("kv_cache_blocks", "preemptions_total", "generated_tokens_total")
    for outcome, count in soak.outcomes.most_common():
        print(f"{outcome}: {count}")
    for name in (*totals, *held):
        print(f"{name}: {metrics[f'headrace_{name}']:.0f}")
    print(f"RSS growth over the second half: {growth:.1f} MiB")
    faults = [f"{name} is not 0" for name in held if metrics[f"headrace_{name}"]]
    if growth > LEVEL_MIB:
        faults.append(f"RSS grew by more than {LEVEL_MIB} MiB")
    if any(outcome.startswith("WRONG") for outcome in soak.outcomes):
        faults.append("some replies were wrong")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--threads 2'")
    add("--requests", type=int, default=10_000)
    add("--clients", type=int, default=32)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.requests < CHECKPOINTS:
        parser.error(f"--requests must be at least {CHECKPOINTS}")
    with own_server([args.model, *SERVE_FLAGS.split(), *args.serve_flags]) as url:
        if faults := uvloop.run(run(url, args)):
            sys.exit("; ".join(faults))


if __name__ == "__main__":
    main()
