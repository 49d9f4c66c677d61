"""Pure ASGI middleware for every request: origin, key, body, disconnects and errors."""

import asyncio
import re
import time
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.app.errors import ApiError
from headrace.app.gateway.context import CLIENT_LEFT, RequestContext, read_duration
from headrace.app.gateway.gateway import Gateway
from headrace.app.http.listener import is_loopback
from headrace.app.http.replies import error_reply
from headrace.app.settings import Settings

_PUBLIC_PATHS = ("/health", "/ready", "/ping", "/", "/favicon.ico")
_PUBLIC_PREFIX = "/static/"  # the playground's files
_POLLED_PATHS = ("/health", "/ready", "/ping", "/load", "/metrics", "/playground/markdown")
_UPLOAD = ("POST", "/v1/files")  # its route reads the body as it comes, under limits of its own
_LISTINGS = ("/v1/files", "/v1/batches")  # give away stored data to one who knows no id
_LOCAL_NAME = re.compile(r"[^.]*|[\d.]+|\[.*\]|.*\.(localhost|local|internal)")  # no site has one
_CLOSE = {"connection": "close"}  # the rest of the body will not be read


class RequestMiddleware:
    """Gives each request its context, and cancels its route the moment that the client leaves."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app = app
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope["path"] = scope["path"].rstrip("/") or "/"  # a redirect would lose a proxy's address
        gateway, headers = self._gateway, Headers(scope=scope)
        request_id = headers.get("x-request-id")
        with RequestContext(gateway, "http", "other", request_id) as ctx:
            scope["context"] = ctx
            ctx.quiet = scope["path"] in _POLLED_PATHS
            exchange = _Exchange(ctx, receive, send)
            try:
                self._identify(ctx, scope["path"], headers)
                await exchange.run(self._app, scope, headers)
            except Exception as error:
                refusal = ctx.fail(error)
                if not exchange.replying:
                    await error_reply(refusal, scope["path"])(scope, receive, exchange.send)
            finally:
                ctx.route = getattr(scope.get("route"), "path", ctx.route)

    def _identify(self, ctx: RequestContext, path: str, headers: Headers) -> None:
        settings = self._gateway.settings
        origin = headers.get("origin")
        if origin is not None and not _is_welcome(origin, headers.get("host", ""), settings):
            message = "Requests from this origin are refused; --allowed-origins can list it."
            raise ApiError(403, message, code="origin_not_allowed")
        if origin is None and path.startswith(_LISTINGS) and not self._gateway.keys.required:
            _check_host(headers.get("host", ""), settings)
        public = path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIX)
        ctx.identify(headers, public=public or (path == "/metrics" and settings.public_metrics))
        ctx.timeout = read_duration(headers.get("x-stainless-read-timeout")) or None


class _Exchange:
    """One request's messages, between the server and the routes."""

    def __init__(self, ctx: RequestContext, receive: Receive, send: Send) -> None:
        self.replying = False
        self._ctx = ctx
        self._receive = receive
        self._send = send
        self._replied = False
        self._client_left = False
        self._body: bytes | None = None

    async def run(self, app: ASGIApp, scope: Scope, headers: Headers) -> None:
        if (scope["method"], scope["path"]) == _UPLOAD:
            await app(scope, self._receive, self.send)
            return
        self._body = await self._read_body(int(headers.get("content-length", 0)))
        if self._body is None:
            self._ctx.status = CLIENT_LEFT
            return
        self._ctx.arrived_at = time.monotonic()
        task = asyncio.current_task()
        assert task is not None
        watcher = asyncio.create_task(self._cancel_on_disconnect(task))
        try:
            await app(scope, self._replay_body, self.send)
        except asyncio.CancelledError:
            if not self._client_left or task.uncancel():
                raise
        finally:
            watcher.cancel()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            ctx, self.replying = self._ctx, True
            ctx.status = message["status"]
            added = ctx.response_headers()
            encoded = [(name.encode(), value.encode()) for name, value in added.items()]
            message = {**message, "headers": [*message.get("headers", ()), *encoded]}
        elif not message.get("more_body"):
            self._replied = True
        await self._send(message)

    async def _read_body(self, announced: int) -> bytes | None:
        """None if the client left."""
        settings = self._ctx.gateway.settings
        parts, size = [], 0
        try:
            async with asyncio.timeout(settings.client_timeout):
                while max(size, announced) <= settings.max_body_bytes:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        return None
                    parts.append(message.get("body", b""))
                    size += len(parts[-1])
                    if not message.get("more_body") and size <= settings.max_body_bytes:
                        return b"".join(parts)
        except TimeoutError:
            late = f"The body did not arrive within {settings.client_timeout:g} s."
            raise ApiError(408, late, code="body_timeout", headers=_CLOSE) from None
        large = f"The body is larger than {settings.max_body_bytes} bytes (--max-body-bytes)."
        raise ApiError(413, large, code="body_too_large")

    async def _replay_body(self) -> Message:
        body, self._body = self._body, None
        if body is None:
            await asyncio.Event().wait()  # a disconnect comes as a cancellation instead
        return {"type": "http.request", "body": body, "more_body": False}

    async def _cancel_on_disconnect(self, task: asyncio.Task[object]) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._replied:
            self._client_left = True
            if self._ctx.error is None:
                self._ctx.status = CLIENT_LEFT
            task.cancel()


def _check_host(host: str, settings: Settings) -> None:
    """A site that has pointed its name at 127.0.0.1 sends no Origin with a GET: only its Host."""
    if settings.allow_no_key or _LOCAL_NAME.fullmatch(re.sub(r":\d+$", "", host.lower())):
        return
    if not any(_is_welcome(f"{scheme}://{host}", host, settings) for scheme in ("http", "https")):
        message = "Without a key, stored data is not served under this host name. "
        message += "Start with --api-key, or list the address in --allowed-origins."
        raise ApiError(403, message, code="origin_not_allowed")


def _is_welcome(origin: str, host: str, settings: Settings) -> bool:
    if origin in settings.allowed_origins or "*" in settings.allowed_origins:
        return True
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    # Any site can point its own name at 127.0.0.1, and would then look like our own page.
    rebound = is_loopback(settings.host) and not is_loopback(page.hostname or "")
    return bool(host) and page.netloc == host and not rebound
