"""What is known of one request, for its log line, its metrics and its span."""

import logging
import re
import time
import uuid
from http import HTTPStatus

from headrace.app.errors import ApiError
from headrace.engine.frontend.generation import Generation
from headrace.engine.params import SamplingParams

logger = logging.getLogger("headrace")

_FIT_REQUEST_ID = re.compile(r"[\w.:=+/@-]{1,128}", re.ASCII)
_LONGEST_PARAM = 100  # characters; it may end in a key of the request's own


class RequestRecord:
    def __init__(self, tenant: str, protocol: str, route: str, request_id: str | None) -> None:
        """`route` is a metric's label, so it never holds user text."""
        self.tenant = tenant  # the key's name
        self.protocol = protocol
        self.route = route
        fit = request_id is not None and _FIT_REQUEST_ID.fullmatch(request_id)
        self.id = fit[0] if fit else uuid.uuid4().hex
        self.traceparent: str | None = None
        self.quiet = False  # polled: logged only at debug level, and not traced
        self.status = 200
        self.error: ApiError | None = None
        self.model_label = ""  # its model's name, on a server that has several
        self.interrupted = False  # it was aborted so that its model could be unloaded
        self.adapter: str | None = None  # the name of a LoRA adapter
        self.params: SamplingParams | None = None
        self.generations: list[Generation] = []
        self.began_at = time.monotonic()

    def abort(self) -> None:
        for generation in self.generations:
            generation.abort()

    def log(self) -> None:
        level = logging.DEBUG if self.quiet else logging.INFO
        if not logger.isEnabledFor(level):
            return
        fields: dict[str, object] = {
            "request_id": self.id,
            "protocol": self.protocol,
            "route": self.route,
            "status": self.status,
            "key": self.tenant,
            "seconds": round(time.monotonic() - self.began_at, 4),
        }
        if self.model_label:
            fields["model"] = self.model_label
        if self.adapter:
            fields["adapter"] = self.adapter
        if self.error:
            # Never its message, which may quote the request.
            fields["error"] = self.error.code or HTTPStatus(self.error.status).name.lower()
            if self.error.param:
                fields["param"] = self.error.param[:_LONGEST_PARAM]
        for generation in self.generations[-1:]:
            fields["prompt_tokens"] = generation.prompt_tokens
            fields["cached_tokens"] = generation.cached_tokens
            fields["generated_tokens"] = generation.generated_tokens
            if generation.first_token_at is not None:
                fields["first_token_seconds"] = round(generation.first_token_at - self.began_at, 4)
        logger.log(level, "request", extra={"fields": fields})
