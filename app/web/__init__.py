"""The playground: a page that calls the public API, like any other client."""

from headrace.app.web.routes import router

__all__ = ["router"]
