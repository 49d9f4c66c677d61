"""What a batch gets of an idle server, and what it costs live requests.

python -m benchmarks.batches          on the simulated GPU
python -m benchmarks.batches MODEL    on a real model, sized for a CPU
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
import orjson
import uvloop

from benchmarks.host import PLACES, SERVER, Workload, closed_loop
from benchmarks.serving import HEADRACE, own_server

_SETTLING = 2.0  # seconds of live arrivals


class Scale(NamedTuple):
    load: Workload
    seconds: float  # of live arrivals, in each measurement


GPU = Scale(Workload(PLACES, 4 * PLACES, 128, 128), 5.0)
CPU = Scale(Workload(32, 96, 64, 64), 25.0)


class Timing(NamedTuple):
    first_token: float
    per_token: float


async def timed_stream(url: str, load: Workload) -> Timing | None:
    """None if it was refused."""
    address, body, began = urlsplit(url), load.body(), time.perf_counter()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\nHost: h\r\n\r\n".encode() + body)
    status = await reader.readline()  # the headers wait for the first token
    first = time.perf_counter()
    await reader.read()
    writer.close()
    timing = Timing(first - began, (time.perf_counter() - first) / (load.output - 1))
    return timing if b" 200 " in status else None


async def arrive(
    url: str, load: Workload, rate: float, seconds: float
) -> list[asyncio.Task[Timing | None]]:
    """The same Poisson arrivals each time."""
    rng, due, streams = random.Random(0), time.perf_counter(), []
    for _ in range(int(seconds * rate)):
        due += rng.expovariate(rate)
        await asyncio.sleep(due - time.perf_counter())
        streams.append(asyncio.create_task(timed_stream(url, load)))
    return streams


async def summary(streams: list[asyncio.Task[Timing | None]]) -> tuple[Timing, int]:
    """The medians, and how many were refused."""
    served = [timing for timing in await asyncio.gather(*streams) if timing]
    return Timing(*map(statistics.median, zip(*served, strict=True))), len(streams) - len(served)


async def upload(http: httpx.AsyncClient, load: Workload, count: int) -> dict[str, str]:
    """The body that starts a batch of so many lines."""
    bodies = (orjson.loads(load.body()) | {"stream": False} for _ in range(count))
    content = b"\n".join(
        orjson.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body})
        for index, body in enumerate(bodies)
    )
    reply = await http.post("/v1/files", files={"file": content}, data={"purpose": "batch"})
    return {"input_file_id": reply.raise_for_status().json()["id"], "endpoint": "/v1/completions"}


async def measure(url: str, http: httpx.AsyncClient, load: Workload, seconds: float) -> None:
    async def create(body: dict[str, str]) -> str:
        reply = await http.post("/v1/batches", json=body)
        return f"/v1/batches/{reply.raise_for_status().json()['id']}"

    async def progress(path: str) -> tuple[Any, float]:
        return (await http.get(path)).json(), time.perf_counter()

    short, long = (
        await upload(http, load, load.requests),
        await upload(http, load, 4 * load.requests),
    )
    await closed_loop(url, Workload(2, 2, 16, 4))
    await asyncio.sleep(2.5)  # for 2 s after a live request, the server does not count as idle
    began, batch = time.perf_counter(), await create(short)
    while (state := (await progress(batch))[0])["status"] != "completed":
        await asyncio.sleep(seconds / 100)  # each poll takes a core from a model on the CPU
    idle = state["usage"]["output_tokens"] / (time.perf_counter() - began)
    capacity, _ = await closed_loop(url, load)
    print(f"closed loop: {capacity:,.0f} tokens/s; a batch: {idle:,.0f} ({idle / capacity:.0%})")

    rate = capacity / load.output / 2
    settling = await arrive(url, load, rate, _SETTLING)
    alone, refused_alone = await summary(await arrive(url, load, rate, seconds))
    batch = await create(long)
    await asyncio.sleep(0.5)  # it fills the engine
    settling += await arrive(url, load, rate, _SETTLING)
    before, began = await progress(batch)
    streams = await arrive(url, load, rate, seconds)
    after, ended = await progress(batch)
    beside, refused = await summary(streams)
    refused += refused_alone + (await summary(settling))[1]
    kept = (after["usage"]["output_tokens"] - before["usage"]["output_tokens"]) / (ended - began)
    print(f"beside {rate:.1f} live requests/s, {refused} refused: {kept / idle:.0%} of its rate")
    for name, without, with_batch in zip(Timing._fields, alone, beside, strict=True):
        ratio = with_batch / without
        print(f"median {name}: {without * 1e3:.1f} ms, then {with_batch * 1e3:.1f} ({ratio:.2f}x)")


async def main() -> None:
    server, scale = ([*HEADRACE, "serve", *sys.argv[1:]], CPU) if sys.argv[1:] else (SERVER, GPU)
    with tempfile.TemporaryDirectory() as folder, own_server(["--data-dir", folder], server) as url:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            await measure(url, http, *scale)


if __name__ == "__main__":
    uvloop.run(main())
