"""Several real models on one server, against each on its own. Needs Linux.

    python -m benchmarks.several [memory] [sharing] [swaps] [forecast]

memory    a chat model, an embedder and a reranker answer as each does alone, in 0.7 of the memory
sharing   a chat keeps 0.4 of its speed beside a flood of embeddings, with no gap over 0.5 s, and
          a query's embedding takes under 0.5 s beside a flood of chats
swaps     with room for one of two models, 100 requests that alternate take at most 20 swaps
forecast  the memory of a dry run is within 10% of what the server takes
"""

import asyncio
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from benchmarks.serving import HEADRACE, own_server, read_metrics

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The forecast's constants were not measured on these.
FORECAST = [
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
_TEXTS = ["Rivers meander because their outer banks erode.", "Bread rises as yeast ferments."]
_GREEDY = {"temperature": 0, "ignore_eos": True}
REQUESTS: dict[str, tuple[str, dict[str, Any], str]] = {
    "chat": ("completions", {"prompt": _TEXTS[0], "logprobs": 5, **_GREEDY}, "choices"),
    "embed": ("embeddings", {"input": _TEXTS}, "data"),
    "rerank": ("rerank", {"query": "Why do rivers bend?", "documents": _TEXTS}, "results"),
}
_KEYS = '[[key]]\nname = "a"\nkey = "a"\n[[key]]\nname = "b"\nkey = "b"\n'
_GIB = 2**30


@contextmanager
def server_of(models: dict[str, Any], *flags: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "keys.toml").write_text(_KEYS)
        Path(folder, "config.yaml").write_text(json.dumps({"models": models}))
        files = ["--config", f"{folder}/config.yaml", "--keys", f"{folder}/keys.toml"]
        with own_server([*files, "--public-metrics", *flags]) as url:
            yield url


def servers_gib() -> float:
    """The proportional memory of all that this process has started."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / _GIB


def post(url: str, path: str, body: dict[str, Any], key: str = "a") -> Any:
    headers = {"authorization": f"Bearer {key}"}
    return aiohttp.request("POST", f"{url}/v1/{path}", json=body, headers=headers)


async def ask(url: str, name: str, **more: object) -> Any:
    path, body, field = REQUESTS[name]
    async with post(url, path, body | more) as reply:
        return (await reply.json())[field]


async def memory() -> None:
    with ExitStack() as stack:
        urls = {name: stack.enter_context(own_server([model])) for name, model in MODELS.items()}
        alone, apart = [await ask(url, name) for name, url in urls.items()], servers_gib()
    with server_of(MODELS) as url:
        answers, together = [await ask(url, name, model=name) for name in MODELS], servers_gib()
    print(f"the same bits: {answers == alone}")
    print(f"memory: {together:.2f} GiB against {apart:.2f}, which is {together / apart:.2f}")


async def chat(url: str, key: str = "a") -> tuple[float, float]:
    """Returns tokens a second, and the longest wait for a chunk."""
    prompt = random.choices(range(1000, 40000), k=128)
    body = {"prompt": prompt, "max_tokens": 256, "stream": True, **_GREEDY}
    times = [time.perf_counter()]
    async with post(url, "completions", body, key) as reply:
        reply.raise_for_status()
        times += [time.perf_counter() async for _ in reply.content.iter_any()]
    return 256 / (times[-1] - times[0]), max(b - a for a, b in itertools.pairwise(times))


async def embed(url: str, texts: list[str], key: str) -> float:
    began = time.perf_counter()
    async with post(url, "embeddings", {"input": texts, "encoding_format": "base64"}, key) as reply:
        reply.raise_for_status()
        await reply.read()
    return time.perf_counter() - began


@asynccontextmanager
async def flooding(clients: int, request: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    async def client() -> None:
        while True:
            with suppress(aiohttp.ClientResponseError):
                await request()

    tasks = [asyncio.create_task(client()) for _ in range(clients)]
    await asyncio.sleep(1)
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await asyncio.sleep(2.5)  # until steps are no longer kept short


async def sharing() -> None:
    words = " ".join(_TEXTS).split()
    passages = [" ".join(random.choices(words, k=100)) for _ in range(32)]
    rounds, waits = [], []
    with own_server([MODELS["chat"]]) as own, server_of(MODELS) as url:
        for _ in range(5):
            apart, alone = (await chat(own))[0], (await chat(url))[0]
            async with flooding(8, lambda: embed(url, passages, "b")):
                beside, gap = await chat(url)
            rounds.append((alone / apart, beside / alone, gap))
        async with flooding(48, lambda: chat(url, "b")):
            for _ in range(40):
                waits.append(await embed(url, _TEXTS[:1], "a"))
                await asyncio.sleep(random.uniform(0.1, 0.5))
    idle, kept, gaps = zip(*rounds, strict=True)
    print(f"a chat beside idle models: {statistics.median(idle):.2f} of its own server's speed")
    print(
        f"beside a flood: {statistics.median(kept):.2f} of its speed; longest gap {max(gaps):.2f} s"
    )
    print(f"a query beside chats: median {statistics.median(waits):.2f} s, most {max(waits):.2f} s")


async def swap_round(url: str, clients: list[Iterable[str]]) -> str:
    statuses, waits, peak = Counter[int](), [0.0], 0.0

    async def client(names: Iterable[str]) -> None:
        for name in names:
            began = time.perf_counter()
            async with post(url, "completions", REQUESTS["chat"][1] | {"model": name}) as reply:
                await reply.read()
                statuses[reply.status] += 1
            waits.append(time.perf_counter() - began)

    async def loads() -> float:
        metrics = await read_metrics(url)
        return sum(metrics[f"headrace_model_loads_total {name}"] for name in "ab")

    before, running = await loads(), asyncio.gather(*map(client, clients))
    while not running.done():
        peak = max(peak, await asyncio.to_thread(servers_gib))
        await asyncio.sleep(0.2)
    await running
    swaps = await loads() - before
    return (
        f"{dict(statuses)}, {swaps:.0f} loads, longest wait {max(waits):.1f} s, peak {peak:.2f} GiB"
    )


async def swaps(budget: float = 1.8) -> None:
    own = {"load": "on-demand", "max-model-len": 2048}
    models = {"a": {"model": MODELS["chat"], **own}, "b": {"model": LARGER, **own}}
    with server_of(models, "--max-memory-gib", str(budget)) as url:
        print(f"swaps within {budget} GiB; the replies' statuses:")
        shared = iter("ab" * 50)
        print(f"  from one list that alternates: {await swap_round(url, [shared] * 4)}")
        print(f"  two clients for each: {await swap_round(url, ['a' * 25, 'b' * 25] * 2)}")
        own_lists = [(start * 13)[:25] for start in ("ab", "ba") * 2]
        print(f"  each client alternates: {await swap_round(url, [*own_lists])}")


async def forecast() -> None:
    for model in FORECAST:
        printed = subprocess.check_output([*HEADRACE, "serve", "--dry-run", model], text=True)
        (told,) = map(float, re.findall(r"([\d.]+) GiB when ready", printed))
        with own_server([model]):
            held = servers_gib()
        print(f"{model}: told {told:.2f} GiB, measured {held:.2f}: {told / held - 1:+.0%}")


PARTS: dict[str, Callable[[], Any]] = {
    "memory": memory,
    "sharing": sharing,
    "swaps": swaps,
    "forecast": forecast,
}

if __name__ == "__main__":
    random.seed(0)
    for part in sys.argv[1:] or PARTS:
        uvloop.run(PARTS[part]())
