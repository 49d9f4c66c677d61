"""Answers a line with the routes that HTTP uses, as background work."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import orjson
from fastapi import FastAPI
from starlette.datastructures import State
from starlette.types import Message

from headrace.app.batches.lines import Answer, Line, Usage
from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Key
from headrace.app.openai import chat, completions, embeddings, responses, scoring
from headrace.engine.frontend.generation import Generation
from headrace.engine.inputs import Caller

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
)

_LARGE_REPLY = 1 << 16  # bytes; a larger one is read off the event loop


class _LineContext(RequestContext):
    def __init__(self, gateway: Gateway, key: Key, url: str, accepted: asyncio.Event) -> None:
        super().__init__(gateway, "batch", url, None)
        self.key, self.tenant = key, key.name
        self.quiet = True  # a batch logs when it starts and ends
        self._accepted = accepted

    async def admit(self, priority: int = 0) -> None:
        self.meter()

    async def run(
        self, start: Callable[[Caller], Awaitable[Generation]], *args: Any, **kwargs: Any
    ) -> Generation:
        async def start_in_background(caller: Caller) -> Generation:
            generation = await start(replace(caller, background=True))
            self._accepted.set()
            return generation

        return await super().run(start_in_background, *args, **kwargs)


class Endpoints:
    """`state` is the HTTP application's, so that lines see the same stored responses."""

    def __init__(self, gateway: Gateway, state: State | None = None) -> None:
        self.gateway = gateway
        self._app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})
        self._app.state = state if state is not None else State()
        for module in (chat, completions, responses, embeddings, scoring):
            self._app.include_router(module.router)

    async def answer(
        self, key: Key, line: Line, url: str, body: bytes, accepted: asyncio.Event
    ) -> Answer:
        """Raises an `ApiError` if the line is not to blame, and should be tried again.

        `accepted` is set once its tokens count against the key's quota.
        """
        gateway = self.gateway
        with _LineContext(gateway, key, url, accepted) as ctx:
            try:
                ctx.meter()
                status, reply = await self._call(ctx, url, body)
            except Exception as error:
                failure = ctx.fail(error)
                if failure.is_refusal:
                    raise failure from None
                if gateway.closed or gateway.fault():
                    raise ApiError(503, "The engine has stopped.", code="stopped") from None
                status, reply = failure.status, orjson.dumps(failure.openai_body())
        large = len(reply) > _LARGE_REPLY
        usage = await asyncio.to_thread(_usage, reply) if large else _usage(reply)
        return Answer.of_response(line, status, ctx.id, reply)._replace(usage=usage)

    async def _call(self, ctx: RequestContext, url: str, body: bytes) -> tuple[int, bytes]:
        unread, parts = [{"type": "http.request", "body": body}], []

        async def receive() -> Message:
            if not unread:
                await asyncio.Event().wait()  # nobody ever disconnects
            return unread.pop()

        async def send(message: Message) -> None:
            ctx.status = message.get("status", ctx.status)
            parts.append(message.get("body", b""))

        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": []}
        await self._app(scope | {"context": ctx}, receive, send)
        return ctx.status, b"".join(parts)


def _usage(reply: bytes) -> Usage:
    """The Responses API has names of its own for the same counts."""
    usage = orjson.loads(reply).get("usage") or {}
    inputs = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    outputs = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return Usage(
        usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
        inputs.get("cached_tokens") or 0,
        usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        outputs.get("reasoning_tokens") or 0,
    )
