"""What the cache tiers gain after a crash and among many conversations, and what they cost.

    python -m benchmarks.tiers restart conversations overhead

Each part starts its own servers. Flags that it does not know go to them.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import aiohttp
import httpx
import psutil

from benchmarks.compare import WORKLOADS
from benchmarks.serving import own_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY = 8  # tokens
TURN = 0.25  # seconds


class Reply(NamedTuple):
    first_token: float  # seconds
    token_ids: list[int]
    logprobs: list[float]


def complete(url: str, prompt: list[int]) -> Reply:
    body = {"prompt": prompt, "max_tokens": REPLY, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "logprobs": 0, "return_token_ids": True}
    arrivals: list[float] = []
    choices: list[dict[str, Any]] = []
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        began = time.perf_counter()
        with http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    arrivals.append(time.perf_counter() - began)
                    choices += json.loads(line.removeprefix("data: "))["choices"]
    token_ids = [token for choice in choices for token in choice.get("token_ids") or ()]
    scores = [s for c in choices for s in (c["logprobs"] or {}).get("token_logprobs", ())]
    assert len(token_ids) == len(scores) == REPLY
    return Reply(arrivals[0], token_ids, scores)


def fresh_tokens(count: int) -> list[int]:
    return random.choices(range(1000, 40000), k=count)


def started_processes() -> list[psutil.Process]:
    """The gateways and the engines of this benchmark's own servers."""
    return psutil.Process().children(recursive=True)


@contextmanager
def disk_tier(options: argparse.Namespace) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        yield ["--kv-cache-dir", folder]


def restart(options: argparse.Namespace, server: list[str]) -> None:
    prompts = [fresh_tokens(4000) for _ in range(options.rounds)]
    with disk_tier(options) as disk:
        with own_server(server + disk) as url:
            cold = [complete(url, prompt) for prompt in prompts]
            for process in reversed(started_processes()):  # as soon as the last reply has ended
                process.kill()
        with own_server(server + disk) as url:
            warm = [complete(url, prompt) for prompt in prompts]
    report("restart", "cold", cold, "after kill -9", warm)


def conversations(options: argparse.Namespace, server: list[str]) -> None:
    """They take turns, so that the cache has lost each one by its next turn."""
    count, turns, message = 8, 3, 16
    opening = options.cache_tokens * 4 // count
    server = [*server, "--kv-cache-tokens", str(options.cache_tokens)]
    script = [
        [fresh_tokens(message if turn else opening) for _ in range(count)] for turn in range(turns)
    ]

    def later_turns(flags: list[str]) -> list[Reply]:
        histories: list[list[int]] = [[] for _ in range(count)]
        replies = []
        with own_server(server + flags) as url:
            for messages in script:
                for history, tokens in zip(histories, messages, strict=True):
                    history += tokens
                    replies.append(complete(url, history))
                    history += replies[-1].token_ids
        return replies[count:]

    without = later_turns([])
    report("conversations", "no tiers", without, "host", later_turns(["--kv-offload-gib", "1"]))
    with disk_tier(options) as disk:
        report("conversations", "no tiers", without, "disk", later_turns(disk))


def overhead(options: argparse.Namespace, server: list[str]) -> None:
    """The workloads of `benchmarks.compare`, whose prompts are fresh: every block is written."""
    with disk_tier(options) as disk, ExitStack() as stack:
        servers: dict[str, list[psutil.Process]] = {}
        for flags in ([], [*disk, "--kv-offload-gib", "2"]):
            others = set(started_processes())
            url = stack.enter_context(own_server(server + flags))
            servers[url] = [process for process in started_processes() if process not in others]
            complete(url, fresh_tokens(64))
        ratios = []
        for workload in options.workloads:
            off, on = asyncio.run(in_turns(servers, workload))
            ratios.append(on / off)
            print(f"overhead, {workload}: {off:.1f} tokens/s, with both tiers {on:.1f}", flush=True)
    print(f"overhead: {statistics.geometric_mean(ratios):.3f} of the speed without tiers")


async def in_turns(servers: dict[str, list[psutil.Process]], workload: str) -> list[float]:
    """Each server's tokens a second, while the other is stopped. The turns are short, because a
    shared machine's speed drifts by more than the difference that is sought.
    """
    _, requests, _, _, output, _ = WORKLOADS[workload]
    seconds = dict.fromkeys(servers, 0.0)
    everyone = [process for processes in servers.values() for process in processes]
    try:
        for process in everyone:
            process.suspend()
        runs = {url: asyncio.create_task(run_workload(url, workload)) for url in servers}
        while unfinished := [url for url, run in runs.items() if not run.done()]:
            for url in unfinished:
                began = time.perf_counter()
                for process in servers[url]:
                    process.resume()
                await asyncio.wait([runs[url]], timeout=TURN)
                for process in servers[url]:
                    process.suspend()
                seconds[url] += time.perf_counter() - began
        await asyncio.gather(*runs.values())
    finally:
        for process in everyone:
            process.resume()
    return [requests * output / each for each in seconds.values()]


async def run_workload(url: str, workload: str) -> None:
    clients, requests, shared, own, output, sampling = WORKLOADS[workload]
    prefix, left = fresh_tokens(shared), iter(range(requests))
    fields: dict[str, Any] = {"max_tokens": output, "ignore_eos": True, "stream": True, **sampling}
    fields["stream_options"] = {"include_usage": True}

    async def client(http: aiohttp.ClientSession) -> None:
        for _ in left:
            body = fields | {"prompt": prefix + fresh_tokens(own)}
            async with http.post("/v1/completions", json=body) as reply:
                last = (await reply.text()).split("\n\n")[-3]  # the one before [DONE]
            assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == output

    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))


def report(part: str, before: str, slow: list[Reply], after: str, quick: list[Reply]) -> None:
    cold, warm = (statistics.median(r.first_token for r in replies) for replies in (slow, quick))
    same = [reply[1:] for reply in slow] == [reply[1:] for reply in quick]
    print(
        f"{part}: median first token {cold * 1e3:.0f} ms ({before}), {warm * 1e3:.0f} ms ({after}):"
        f" {cold / warm:.1f} times sooner, with {'identical' if same else 'DIFFERENT'} output",
        flush=True,
    )


PARTS: dict[str, Callable[[argparse.Namespace, list[str]], None]] = {
    part.__name__: part for part in (restart, conversations, overhead)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="prompts for the restart")
    parser.add_argument("--cache-tokens", type=int, default=2048, help="for the conversations")
    workloads = list(WORKLOADS)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--folder", help="on the disk to measure; else the temporary folder")
    options, flags = parser.parse_known_args()
    for part in options.parts:
        PARTS[part](options, [options.model, *flags])


if __name__ == "__main__":
    main()
