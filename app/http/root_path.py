"""Serving under a prefix, behind a proxy that may or may not take it off."""

from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """Outermost, so that everything else sees one spelling of each path."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope.get("path", ""), self._app
        if path == self._prefix:  # the playground's links are relative
            app = RedirectResponse(f"{quote(self._prefix)}/")
        elif path.startswith(f"{self._prefix}/"):
            scope = {**scope, "path": path.removeprefix(self._prefix)}
        await app(scope, receive, send)
