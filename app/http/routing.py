"""How routes get their body and their context."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import orjson
from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError, model_validator

from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.limits import check_limit
from headrace.app.http.compression import decompress
from headrace.app.settings import Settings
from headrace.engine.errors import InvalidRequestError

_LARGE_BODY = 1 << 16  # bytes; a larger one is checked off the event loop
_REASONS = {
    **dict.fromkeys(("audio", "modalities"), "its models write only text"),
    **dict.fromkeys(("functions", "function_call"), "use tools and tool_choice"),
    **dict.fromkeys(("web_search_options", "mcp_servers", "container"), "it runs no hosted tools"),
    "context_management": "it compacts only when asked, at /v1/responses/compact",
    "moderation": "it has no moderation model",
    "prompt": "it stores no prompts; send instructions and input",
}


class Schema(BaseModel):
    """Base of request bodies and their parts. Null means absent; unknown fields are ignored."""

    # Fields known from other servers that would change the answer, with their neutral values.
    unhonoured: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name in sorted(cls.unhonoured.keys() & given.keys()):
            if given[name] not in cls.unhonoured[name]:
                reason = _REASONS.get(name, "ignoring it would change the answer")
                raise InvalidRequestError(f"{name} is not supported by this server: {reason}", name)
        return given


_Request = TypeVar("_Request", bound=Schema)


async def _current(request: Request) -> RequestContext:
    ctx: RequestContext = request.scope["context"]
    return ctx


async def _metered(request: Request) -> RequestContext:
    ctx = await _current(request)
    ctx.meter()
    return ctx


async def _admitted(request: Request) -> RequestContext:
    ctx = await _current(request)
    body = await request.json()
    fields, models = body if isinstance(body, dict) else {}, ctx.gateway.models
    ctx.meter()
    model = models.named(fields.get("model")) if len(models) > 1 else ctx.model
    # One in the background waits in the data folder, and not in the engine's queue.
    if model and fields.get("background") is not True:
        priority = fields.get("priority")
        ctx.count_under(model)
        await ctx.check_capacity(model, priority if isinstance(priority, int) else 0)
    return ctx


# Each is a route parameter's type. The middleware has checked the key, and will close the context.
Authenticated = Annotated[RequestContext, Depends(_current)]
Metered = Annotated[RequestContext, Depends(_metered)]  # counts against the key's quota
Admitted = Annotated[RequestContext, Depends(_admitted)]  # and has passed the engine's cheap gate


class _ParsedRequest(Request):
    parsed: Any = None

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """For `APIRouter(route_class=JsonRoute)`: a body is JSON, whatever its content type says."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            scope = request.scope
            headers = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*headers, (b"content-type", b"application/json")]
            request = _ParsedRequest(scope, request.receive)
            body, settings = await request.body(), scope["context"].gateway.settings
            encoding = request.headers.get("content-encoding", "").lower()
            if body and encoding not in ("", "identity"):
                body = await asyncio.to_thread(decompress, body, encoding, settings.max_body_bytes)
            if body:
                request.parsed = await _read_json(body, settings)
            try:
                return await handle(request)
            except RequestValidationError as error:
                raise _explain(error.errors(), request.parsed) from None

        return parse_and_handle


async def read_request(schema: type[_Request], body: bytes, settings: Settings) -> _Request:
    """Reads a body that did not come over HTTP, with the limits and errors of one that did."""
    parsed = await _read_json(body, settings)
    try:
        return schema.model_validate(parsed)
    except ValidationError as error:
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise _explain(problems, parsed) from None


async def _read_json(body: bytes, settings: Settings) -> Any:
    if len(body) > _LARGE_BODY:
        return await asyncio.to_thread(_parse, body, settings)
    return _parse(body, settings)


def _parse(body: bytes, settings: Settings) -> Any:
    containers = body.count(b"[") + body.count(b"{")
    # Counted before parsing, which for a body of empty lists takes twenty times its size.
    values = containers + body.count(b",")
    check_limit(settings, "max_json_values", values, "commas and opening brackets", None)
    try:
        parsed = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if containers > min(settings.max_json_depth, settings.max_json_objects):
        levels = _containers_by_level(parsed)
        check_limit(settings, "max_json_depth", len(levels), "levels of JSON", None)
        # Each may become a model, and those are built on the event loop.
        check_limit(settings, "max_json_objects", sum(levels), "objects and arrays", None)
    return parsed


def _containers_by_level(value: Any) -> list[int]:
    counts, level = [], [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        counts.append(len(level))
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    return counts


def _explain(errors: Sequence[Any], body: Any) -> InvalidRequestError:
    """Of a union's many complaints, the one that got deepest into the body is the useful one."""
    problems = [(_path(problem, body), problem) for problem in errors[:64]]
    field = problems[0][0][:1]
    path, problem = max((p for p in problems if p[0][:1] == field), key=lambda p: len(p[0]))
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequestError):
        return InvalidRequestError(str(cause), cause.param or param or None)
    message = problem["msg"].removeprefix("Value error, ")
    if not path:
        return InvalidRequestError(message if cause else "the body must be a JSON object")
    return InvalidRequestError(f"{param}: {message}", param)


def _path(problem: dict[str, Any], body: Any) -> list[str | int]:
    """Pydantic's location, less the names of union members that it puts in."""
    source, *location = problem["loc"]
    if source != "body":
        return list(location)
    path = []
    for part in location:
        in_list = isinstance(body, list) and isinstance(part, int)
        if in_list or (isinstance(body, dict) and part in body):
            path.append(part)
            body = body[part]
    if problem["type"] == "missing" and location[-1:] != path[-1:]:
        path.append(location[-1])
    return path
