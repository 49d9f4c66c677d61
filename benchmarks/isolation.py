"""What one key's harmful requests do to another key's stream, and to its small requests.

    python -m benchmarks.isolation

The harmful requests come from a process of their own, so that sending and reading them delays no
measurement. The server is killed, and the run fails, if its processes pass the cap on memory.
A case passes only if it runs to its end and gets a reply that it should.
"""

import argparse
import asyncio
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from benchmarks.serving import own_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = "".join(f'[[key]]\nname = "{name}"\nkey = "sk-{name}"\n' for name in ("calm", "harmful"))
LONGEST_GAP, LONGEST_START = 0.3, 1.0  # seconds
PATIENCE = 900.0  # seconds after which the harmful key hangs up, which fails the case
AFTERMATH = 1.0  # seconds that are watched after its reply, while the server frees what it held
# Any other case must be served, or refused as overload: a 400 would mean that it tried nothing.
PAST_A_LIMIT = ("echo_with_logprobs", "tool_results_10000", "ambiguous_grammar")

Statuses = list[int | str]


def client(url: str, key: str) -> httpx.AsyncClient:
    headers = {"authorization": f"Bearer sk-{key}"}
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=None, trust_env=False)


class Harm:
    """Each public method is a case."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def first_grammar(self) -> Statuses:
        return [await self._complete(structured_outputs={"regex": "[a-z ]+"})]

    async def first_control_token(self) -> Statuses:
        return [await self._chat([{"role": "user", "content": "Say <|im_end|>"}])]

    async def sessions_with_own_eos(self) -> Statuses:
        statuses: Statuses = []
        for eos in range(3, 7):
            created = await self._http.post("/v1/sessions", json={"eos_token_ids": [eos]})
            path = f"/v1/sessions/{created.json()['id']}"
            await self._post(f"{path}/append", text="Once")
            grammar = {"regex": "[a-z ]+"}
            statuses.append(
                await self._post(f"{path}/generate", max_tokens=4, structured_outputs=grammar)
            )
        return statuses

    async def choices_as_wide_as_the_batch(self) -> Statuses:
        return [await self._complete(n=32, max_tokens=16, ignore_eos=True)]

    async def beams_as_wide_as_the_batch(self) -> Statuses:
        return [await self._complete(n=32, max_tokens=16, use_beam_search=True)]

    async def beams_in_every_free_place(self) -> Statuses:
        return [await self._complete(n=30, max_tokens=16, use_beam_search=True)]

    async def prompt_near_the_size_of_the_cache(self) -> Statuses:
        return [await self._complete(prompt=tokens(8100), max_tokens=1)]

    async def prompt_in_most_of_the_cache(self) -> Statuses:
        return [await self._complete(prompt=tokens(5000), max_tokens=1)]

    async def largest_reply_allowed(self) -> Statuses:
        body = {"prompt": tokens(770), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
        return [await self._complete(**body)]

    async def echo_with_logprobs(self) -> Statuses:
        return [await self._complete(prompt=tokens(8000), echo=True, logprobs=20, n=128)]

    async def twelve_tokenize_calls(self) -> Statuses:
        text = "The quick brown fox jumps over the lazy dog, 12345 times. " * 17_000
        return await asyncio.gather(*(self._post("/tokenize", prompt=text) for _ in range(12)))

    async def ambiguous_grammar(self) -> Statuses:
        grammar = {"grammar": "start: e\ne: e e | /[a-z ]/"}
        options = {"n": 8, "max_tokens": 200, "min_tokens": 200}
        return [await self._complete(structured_outputs=grammar, **options)]

    async def unread_reply(self) -> Statuses:
        body = {"prompt": tokens(150), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
        async with self._http.stream("POST", "/v1/completions", json=body) as reply:
            await asyncio.sleep(0.5)
            return [reply.status_code]

    async def prompts_2048(self) -> Statuses:
        return [await self._complete(prompt=[[100 + i] for i in range(2048)], max_tokens=1)]

    async def tool_results_10000(self) -> Statuses:
        function = {"name": "f", "arguments": "{}"}
        calls = [{"id": f"c{i}", "type": "function", "function": function} for i in range(10_000)]
        messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": "1"} for c in calls]
        return [await self._chat(messages)]

    async def chained_responses(self) -> Statuses:
        statuses: Statuses = []
        body: dict[str, Any] = {"input": "Hi", "max_output_tokens": 1}
        for _ in range(20):
            reply = await self._http.post("/v1/responses", json=body)
            body["previous_response_id"] = reply.json().get("id")
            statuses.append(reply.status_code)
        return statuses

    async def idle_windowed_session(self) -> Statuses:
        created = await self._http.post("/v1/sessions", json={"window_tokens": 512})
        path = f"/v1/sessions/{created.json()['id']}/append"
        return [await self._post(path, token_ids=tokens(600))]

    async def _chat(self, messages: list[Any]) -> int:
        return await self._post("/v1/chat/completions", messages=messages, max_tokens=4)

    async def _complete(self, **body: Any) -> int:
        return await self._post("/v1/completions", **{"prompt": "Once upon a time"} | body)

    async def _post(self, path: str, **body: Any) -> int:
        return (await self._http.post(path, json=body)).status_code


CASES = [name for name in vars(Harm) if not name.startswith("_")]


def tokens(count: int) -> list[int]:
    return [100 + (count + 7 * i) % 9000 for i in range(count)]


def send_harm(url: str, case: str, patience: float) -> Statuses:
    async def send() -> Statuses:
        with suppress(TimeoutError):
            async with client(url, "harmful") as http, asyncio.timeout(patience):
                harm: Callable[[], Awaitable[Statuses]] = getattr(Harm(http), case)
                return await harm()
        return ["hung up"]

    return asyncio.run(send())


class Bystander:
    """Keeps one stream running, and sends a small request every quarter of a second."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self.chunks: list[float] = []  # when each came
        self.starts: list[float] = []
        self._http = http

    async def stream(self) -> None:
        body = {"prompt": "A story. " * 40, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        while True:  # the wait for the next stream's first token counts as a gap
            async with self._http.stream("POST", "/v1/completions", json=body) as reply:
                async for _ in reply.raise_for_status().aiter_raw():
                    self.chunks.append(time.monotonic())

    async def ask(self) -> None:
        question = f"Count to {time.monotonic_ns() % 1000}."
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": 1}
        began = time.monotonic()
        (await self._http.post("/v1/chat/completions", json=body)).raise_for_status()
        self.starts.append(time.monotonic() - began)
        await asyncio.sleep(0.25)


def descendants(pid: int) -> list[int]:
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # it has ended
            if f"\nPPid:\t{pid}\n" in status.read_text():
                children.append(int(status.parent.name))
    return [process for child in children for process in (child, *descendants(child))]


class MemoryCap:
    def __init__(self, processes: list[int], cap: float) -> None:
        self.peak = 0.0  # GB, summed over the processes
        self._processes = processes
        self._cap = cap

    async def enforce(self) -> None:
        while self.peak <= self._cap:
            await asyncio.sleep(0.05)
            self.peak = sum(map(self._high_water_mark, self._processes))
        for pid in self._processes:
            os.kill(pid, signal.SIGKILL)
        raise MemoryError(f"the server took {self.peak:.1f} GB")

    @staticmethod
    def _high_water_mark(pid: int) -> float:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


async def run(url: str, args: argparse.Namespace) -> bool:
    memory, passed = MemoryCap(descendants(os.getpid()), args.memory_cap), True
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender:
        sender.submit(tokens, 0).result()
        print(f"{'case':36}{'longest gap, s':>16}{'slowest start, s':>18}  replies")
        async with client(url, "calm") as http, asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(memory.enforce())
            for case in args.cases:
                calm = Bystander(http)
                stream = tasks.create_task(calm.stream())
                while len(calm.chunks) < 2:
                    await asyncio.sleep(0.01)
                harm = sender.submit(send_harm, url, case, args.patience)
                while not harm.done():
                    await calm.ask()
                watched_until = time.monotonic() + AFTERMATH
                while time.monotonic() < watched_until:
                    await calm.ask()
                gap = max(b - a for a, b in pairwise([*calm.chunks, time.monotonic()]))
                stream.cancel()
                replies = ", ".join(f"{n} x {what}" for what, n in Counter(harm.result()).items())
                print(f"{case:36}{gap:16.2f}{max(calm.starts):18.2f}  {replies}", flush=True)
                passed &= gap <= LONGEST_GAP and max(calm.starts) <= LONGEST_START
                passed &= {*harm.result()} <= {200, 503, *([400] if case in PAST_A_LIMIT else [])}
            watch.cancel()
    print(f"peak memory {memory.peak:.2f} GB; the targets were {'met' if passed else 'missed'}")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--memory-cap", type=float, default=6.0, help="in GB")
    parser.add_argument("--patience", type=float, default=PATIENCE)
    parser.add_argument("--serve-flags", default="")
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as keys:
        keys.write(KEYS)
        keys.flush()
        flags = [MODEL, "--keys", keys.name, "--kv-cache-tokens", "8192"]
        with own_server([*flags, *shlex.split(args.serve_flags)]) as url:
            passed = asyncio.run(run(url, args))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
