"""Errors as clients see them: a status, headers, and a body in OpenAI's or Anthropic's shape."""

import logging
import math
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from headrace.engine.errors import (
    AdapterNotFoundError,
    ContextLengthError,
    HeadraceError,
    InvalidRequestError,
    OverloadedError,
    SessionBusyError,
    SessionLimitError,
    SessionNotFoundError,
)

logger = logging.getLogger("headrace")
current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_LONGEST_MESSAGE = 2000  # characters; a message may quote the request
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_SESSION_ERRORS: dict[type[Exception], tuple[int, str]] = {
    SessionNotFoundError: (404, "session_not_found"),
    SessionBusyError: (409, "session_busy"),
    SessionLimitError: (429, "session_limit"),
}


class ApiError(HeadraceError):
    """`status` is HTTP's, and other protocols map it to their own. `code` is a short label."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="replace").decode())
        self.status = status
        self.param = param
        self.code = code
        self.retry_after = retry_after
        self.headers = dict(headers or {})
        if retry_after is not None:
            self.headers["retry-after"] = str(max(1, math.ceil(retry_after)))
            self.headers["retry-after-ms"] = str(max(1, math.ceil(retry_after * 1000)))

    @property
    def is_refusal(self) -> bool:
        """Nothing is wrong with the request: it may be served later."""
        return self.status in (429, 503)

    def openai_body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _OPENAI_TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def as_api_error(error: Exception) -> ApiError:
    """An error that nobody meant is logged here, without its text, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    message = str(error)
    if isinstance(error, AdapterNotFoundError):
        return ApiError(404, message, param=error.param, code="model_not_found")
    if isinstance(error, InvalidRequestError):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return ApiError(400, message, param=error.param, code=code)
    if isinstance(error, OverloadedError):
        return ApiError(503, message, code=error.reason, retry_after=error.retry_after)
    if known := _SESSION_ERRORS.get(type(error)):
        return ApiError(known[0], message, code=known[1])
    if isinstance(error, HeadraceError):
        return ApiError(500, message, code="generation_failed")
    kind = type(error).__name__
    stack = "".join(traceback.format_tb(error.__traceback__))
    fields = {"request_id": current_request_id.get(), "error": kind, "traceback": stack}
    logger.error("a request failed", extra={"fields": fields})
    message = f"the request failed with {kind}; see the server's log"
    return ApiError(500, message, code="internal_error")
