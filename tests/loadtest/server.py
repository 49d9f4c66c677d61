"""An OpenAI-like server on loopback, with known delays and a known limit."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class KnownServer:
    first_token: float = 0.0  # seconds
    per_token: float = 0.0
    slots: int = 10_000
    when_full: str = "refuse"  # or "queue", or "crawl"
    crawl: float = 0.0  # the extra delay of a request beyond the slots
    refuse_first: int = 0
    retry_after: str | None = None
    most_tokens: int = 10_000
    fault: str | None = None
    usage: bool = True
    key: str | None = None
    model: str = "known"

    url: str = ""
    bodies: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)
    active: int = 0
    peak: int = 0

    async def models(self, request):
        return self._unauthorized(request) or web.json_response({"data": [{"id": self.model}]})

    async def generate(self, request):
        if denial := self._unauthorized(request):
            return denial
        self.bodies.append(body := await request.json())
        self.arrivals.append(time.perf_counter())
        assert ("messages" in body) == ("chat" in request.path)
        full = self.active >= self.slots
        if len(self.bodies) <= self.refuse_first or (full and self.when_full == "refuse"):
            headers = {"Retry-After": self.retry_after} if self.retry_after else {}
            return web.json_response({"error": {"message": "full"}}, status=429, headers=headers)
        if self.fault == "status":
            return web.json_response({"error": {"message": "[/b] <i>\x1b[2Jbad"}}, status=400)
        while self.when_full == "queue" and self.active >= self.slots:
            await asyncio.sleep(0.002)
        self.active += 1
        self.peak = max(self.peak, self.active)
        try:
            return await self._reply(request, body, self.crawl if full else 0)
        finally:
            self.active -= 1

    def _unauthorized(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "wrong key"}, status=401)
        return None

    async def _reply(self, request, body, delay):
        chat, n = "messages" in body, body.get("n", 1)
        tokens = min(body["max_tokens"], self.most_tokens)
        prompt = body["messages"][-1]["content"] if chat else body["prompt"]
        length = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {"prompt_tokens": length, "completion_tokens": n * tokens} if self.usage else None
        first_due = time.perf_counter() + self.first_token + delay
        if not body["stream"]:
            await sleep_until(first_due + (tokens - 1) * self.per_token)
            choices = [{"index": i, "text": "x", "finish_reason": "length"} for i in range(n)]
            return web.json_response({"choices": choices, "usage": usage})

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        if chat:
            await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for step in range(tokens):
            await sleep_until(first_due + step * self.per_token)
            for index in range(n):
                piece = {"delta": {"content": "x"}} if chat else {"text": "x"}
                await send({"choices": [{"index": index, **piece}]})
            if self.fault == "event":
                await send({"error": {"message": "out of memory"}})
            if self.fault == "reset":
                request.transport.abort()
            if self.fault:
                return response
        await send({"choices": [], "usage": usage})
        await response.write(b"data: [DONE]\n\n")
        return response


async def sleep_until(moment):
    await asyncio.sleep(max(0, moment - time.perf_counter()))


@contextmanager
def serving(tls=None, **behaviour):
    server = KnownServer(**behaviour)
    app = web.Application()
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/v1/completions", server.generate)
    app.router.add_post("/v1/chat/completions", server.generate)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start())
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
