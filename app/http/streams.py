"""Server-sent events: how they are written, and the one way that a stream of them is sent."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Protocol

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.turn import Piece, Turn

DONE = b"data: [DONE]\n\n"

_PING_SECONDS = 15  # something this often keeps proxies and clients from closing a quiet stream
_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}

TypedEvents = Iterable[dict[str, Any]]  # each is named after its `type`


def event(data: Any, name: str | None = None) -> bytes:
    """One server-sent event. JSON escapes line breaks, so `data` cannot break out of it."""
    line = b"data: %b\n\n" % orjson.dumps(data)
    return line if name is None else b"event: %b\n%b" % (name.encode(), line)


class Envelope:
    """The fields that all of a stream's chunks share, rendered once."""

    def __init__(self, **shared: Any) -> None:
        self._head = b"data: %b," % orjson.dumps(shared)[:-1]

    def event(self, fields: dict[str, Any]) -> bytes:
        """`fields` must not be empty."""
        return b"%b%b\n\n" % (self._head, orjson.dumps(fields)[1:])


def _openai_error_event(error: ApiError) -> bytes:
    return event(error.openai_body())


class EventStream(Response):
    """Sends rendered events. If they raise, the last is an error: a cut must not pass as an end.

    It does not watch for a disconnect, since the middleware cancels the route on one.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        ctx: RequestContext,
        events: AsyncIterator[bytes],
        error_event: Callable[[ApiError], bytes] = _openai_error_event,
        *,
        keep_alive: Callable[[], bytes] = lambda: b": ping\n\n",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({**_HEADERS, **(headers or {})})
        self._keep_alive = keep_alive
        self._ctx = ctx
        self._events = events
        self._error_event = error_event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinging, last = asyncio.create_task(_ping(send, self._keep_alive)), b""
        try:
            async for rendered in self._events:
                await send({"type": "http.response.body", "body": rendered, "more_body": True})
        except Exception as error:
            self._ctx.abort()
            last = self._error_event(self._ctx.fail(error))
        finally:
            pinging.cancel()
        await send({"type": "http.response.body", "body": last})


async def _ping(send: Send, keep_alive: Callable[[], bytes]) -> None:
    while True:
        await asyncio.sleep(_PING_SECONDS)
        await send({"type": "http.response.body", "body": keep_alive(), "more_body": True})


class TypedEventWriter(Protocol):
    def begin(self) -> TypedEvents: ...

    def keep_alive(self) -> dict[str, Any]:
        """An event that says nothing new. Agents time the gaps between events, not comments."""

    def add(self, piece: Piece) -> TypedEvents: ...


def typed_stream(
    ctx: RequestContext,
    turn: Turn,
    writer: TypedEventWriter,
    error: Callable[[ApiError], dict[str, Any]],
    end: Callable[[], Awaitable[TypedEvents]] | None = None,
    *,
    headers: Mapping[str, str],
) -> EventStream:
    """A turn in a protocol whose events have names: Anthropic's messages, OpenAI's responses."""

    async def events() -> AsyncIterator[bytes]:
        yield _render(writer.begin())
        async for piece in turn:
            if rendered := _render(writer.add(piece)):
                yield rendered
        if end:
            yield _render(await end())

    return EventStream(
        ctx,
        events(),
        lambda failure: _render([error(failure)]),
        keep_alive=lambda: _render([writer.keep_alive()]),
        headers=headers,
    )


def _render(events: TypedEvents) -> bytes:
    return b"".join([event(data, data["type"]) for data in events])
