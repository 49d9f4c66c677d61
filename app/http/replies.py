"""JSON replies, error replies and event streams."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import orjson
from sse_starlette import EventSourceResponse
from starlette.responses import JSONResponse

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext

DONE = b"data: [DONE]\n\n"

_ANTHROPIC_PATH = "/v1/messages"


class JsonReply(JSONResponse):
    """Return one from a route: a bare dict would be walked by FastAPI's slow encoder."""

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def error_reply(error: ApiError, path: str) -> JsonReply:
    body = error.anthropic_body() if path.startswith(_ANTHROPIC_PATH) else error.openai_body()
    return JsonReply(body, error.status, error.headers)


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


class EventStream(EventSourceResponse):
    """Sends rendered events. If they raise, the last is an error: a cut must not pass as an end."""

    def __init__(
        self,
        ctx: RequestContext,
        events: AsyncIterator[bytes],
        error_event: Callable[[ApiError], bytes] = _openai_error_event,
    ) -> None:
        async def guarded() -> AsyncIterator[bytes]:
            try:
                async for rendered in events:
                    yield rendered
            except Exception as error:
                ctx.abort()
                yield error_event(ctx.fail(error))

        super().__init__(guarded(), sep="\n")
