"""How well the host code feeds the simulated GPU of benchmarks/simulated_device.py.

    python -m benchmarks.host [shares] [overload] [step] [admission]

shares     the part of the device's limit that clients get over HTTP, for five workloads
overload   output when three times as many requests arrive as the device can serve
step       the engine process's processor time for a step of 256 plain decodes, without HTTP
admission  processor time to accept a request, with 10 and with 1,000 waiting
"""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import orjson
import psutil
import uvloop

from benchmarks.serving import own_server, read_metrics
from benchmarks.simulated_gpu import STEP_SECONDS, TOKEN_SECONDS, load_simulated, made_up_tokenizer
from headrace import Engine, SamplingParams
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.options import EngineOptions
from headrace.engine.transport.process import Launch, ProcessClient

SERVER = [sys.executable, "-m", "benchmarks.simulated_gpu"]
PLACES = 256
WORDS = range(1000, 40000)


class Workload(NamedTuple):
    clients: int
    requests: int
    prompt: int
    output: int
    sampling: dict[str, Any] = {"temperature": 0}  # noqa: RUF012
    shared: int = 0  # tokens that every prompt starts with, before its own
    tokens: range = WORDS  # of which prompts are made

    @property
    def limit(self) -> float:
        """Output tokens a second, if every step were full and the device never idle."""
        steps = self.requests / self.clients * self.output
        tokens = self.requests * (self.prompt + self.output - 1)
        return self.requests * self.output / (steps * STEP_SECONDS + tokens * TOKEN_SECONDS)

    def body(self, prefix: Sequence[int] = ()) -> bytes:
        fields = {"max_tokens": self.output, "ignore_eos": True, "stream": True, **self.sampling}
        prompt = [*prefix, *random_prompt(self.prompt, self.tokens)]
        return orjson.dumps({"prompt": prompt, **fields})


WORKLOADS = {
    "single": Workload(1, 2, 128, 256),
    "batch": Workload(PLACES, 512, 128, 256),
    "logprobs": Workload(PLACES, 256, 128, 256, {"temperature": 0.8, "top_p": 0.95, "logprobs": 5}),
    "long": Workload(PLACES, 256, 1000, 500),
    "short": Workload(PLACES, 2048, 128, 4),
}


def random_prompt(length: int, tokens: range = WORDS) -> list[int]:
    return random.choices(tokens, k=length)


async def stream(url: str, body: bytes) -> int:
    """The reply's chunks; 0 if it was refused. A bare socket leaves the cores to the server."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nConnection: close\r\nContent-Length: %d"
    writer.write(head % len(body) + b"\r\n\r\n" + body)
    reply = await reader.read()
    writer.close()
    if reply.startswith(b"HTTP/1.1 503"):
        return 0
    if b"data: [DONE]" not in reply:
        raise RuntimeError(f"a stream did not finish: {reply[-300:]!r}")
    return reply.count(b"data: {")


async def closed_loop(url: str, load: Workload) -> tuple[float, float]:
    """Output tokens a second, and chunks for each token."""
    prefix = random_prompt(load.shared)
    bodies, chunks = iter([load.body(prefix) for _ in range(load.requests)]), []

    async def client() -> None:
        for body in bodies:
            chunks.append(await stream(url, body))

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(load.clients)))
    tokens = sum(load.output for count in chunks if count)
    return tokens / (time.perf_counter() - began), sum(chunks) / tokens


async def shares() -> None:
    print("| workload | tokens/s | share | chunks a token |\n| --- | --- | --- | --- |")
    with own_server([], SERVER) as url:
        await closed_loop(url, Workload(2, 2, 16, 4))
        for name, load in WORKLOADS.items():
            rate, chunks = await closed_loop(url, load)
            print(
                f"| `{name}` | {rate:,.0f} | {rate / load.limit:.2f} | {chunks:.2f} |", flush=True
            )


async def overload(seconds: float = 20.0) -> None:
    load = WORKLOADS["batch"]._replace(requests=1024)
    with own_server(["--max-wait", "2"], SERVER) as url:
        capacity, _ = await closed_loop(url, load)
        arrivals, streams = 3 * capacity / load.output, []

        async def generated() -> tuple[float, float]:
            return (await read_metrics(url))["headrace_generated_tokens_total"], time.perf_counter()

        async def arrive(duration: float) -> None:
            due = time.perf_counter()
            for _ in range(int(duration * arrivals)):
                due += random.expovariate(arrivals)
                await asyncio.sleep(due - time.perf_counter())
                streams.append(asyncio.create_task(stream(url, load.body())))

        await arrive(4)  # until the batch and the queue are full
        before, began = await generated()
        await arrive(seconds)
        after, ended = await generated()
        refused = (await asyncio.gather(*streams)).count(0) / len(streams)
    rate = (after - before) / (ended - began)
    print(f"At 3x a capacity of {capacity:,.0f}: {rate / capacity:.0%}, {refused:.0%} refused")


@contextmanager
def simulated_engine() -> Iterator[Engine]:
    with made_up_tokenizer() as folder:
        model = load_simulated(EngineOptions(model=folder))
        with Engine(model, max_wait=1e6, max_queued_requests=2048) as engine:
            yield engine


async def step() -> None:
    """The engine's own process, as the server runs it."""
    with made_up_tokenizer() as folder:
        options = EngineOptions(model=folder)
        client = ProcessClient(Launch(options, load_model=load_simulated))
        try:
            client.wait_until_loaded()
            await client.connect()
            engine, child = AsyncEngine(client, options), psutil.Process(client.process_ids[0])
            params = SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True)
            await asyncio.gather(
                *(engine.submit([random_prompt(128)], params) for _ in range(PLACES))
            )
            await asyncio.sleep(2)
            steps, began = engine.stats().steps, sum(child.cpu_times()[:2])
            await asyncio.sleep(6)
            each = (sum(child.cpu_times()[:2]) - began) / (engine.stats().steps - steps)
        finally:
            client.shut_down()
    print(f"A step of {PLACES} decodes: {each * 1e3:.2f} ms of processor time")


async def admission() -> None:
    with simulated_engine() as engine:
        params = SamplingParams(max_tokens=1000, ignore_eos=True)
        for _ in range(PLACES):
            generation = await engine.submit([random_prompt(128)], params)
        await generation.started()
        for waiting in (10, 1000):
            while engine.stats().waiting < waiting:
                await engine.submit([random_prompt(128)], params)
            times = []
            for prompt in [random_prompt(128) for _ in range(300)]:
                began = time.thread_time()
                generation = await engine.submit([prompt], params)
                times.append(time.thread_time() - began)
                generation.abort()
            print(f"Admission with {waiting} waiting: {statistics.median(times) * 1e6:.0f} µs")


def main() -> None:
    parts = {part.__name__: part for part in (shares, overload, step, admission)}
    if not parts.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        uvloop.run(parts[name]())


if __name__ == "__main__":
    main()
