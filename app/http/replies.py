"""JSON replies and error replies."""

from typing import Any

import orjson
from starlette.responses import JSONResponse

from headrace.app.errors import ApiError

_ANTHROPIC_PATH = "/v1/messages"


class JsonReply(JSONResponse):
    """Return one from a route: a bare dict would be walked by FastAPI's slow encoder."""

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


def error_reply(error: ApiError, path: str) -> JsonReply:
    body = error.anthropic_body() if path.startswith(_ANTHROPIC_PATH) else error.openai_body()
    return JsonReply(body, error.status, error.headers)
