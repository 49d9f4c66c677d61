"""One request of any protocol, from its key to its log line."""

import logging
import random
import re
import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from headrace.app.errors import ApiError, as_api_error
from headrace.app.gateway.keys import Key
from headrace.app.gateway.limits import check_request_size
from headrace.app.telemetry.logs import current_request_id
from headrace.engine.frontend.generation import Generation
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams

if TYPE_CHECKING:
    from headrace.app.gateway.gateway import Gateway
    from headrace.engine.frontend.engine import PromptLike

logger = logging.getLogger("headrace")

CLIENT_LEFT = 499  # nginx's status for it; only logs and metrics see it

_FIT_REQUEST_ID = re.compile(r"[\w.:=+/@-]{1,128}", re.ASCII)
_TIMEOUT_SHARE = 0.9  # a late refusal must reach the client before it gives up


class RequestContext:
    """`admit`, then `submit` or `track`. Closing it aborts whatever it started and left."""

    def __init__(
        self, gateway: "Gateway", key: Key, protocol: str, route: str, request_id: str | None
    ) -> None:
        self.gateway = gateway
        self.key = key
        self.protocol = protocol
        self.route = route
        fit = request_id is not None and _FIT_REQUEST_ID.fullmatch(request_id)
        self.id = fit[0] if fit else uuid.uuid4().hex
        self.max_wait: float | None = None  # seconds that the client allows for the first token
        self.timeout: float | None = None  # seconds of silence after which the client leaves
        self.traceparent: str | None = None
        self.quiet = False  # polled: logged only at debug level, and not traced
        self.status = 200
        self.error: ApiError | None = None
        self.params: SamplingParams | None = None
        self.generations: list[Generation] = []
        self.began_at = time.monotonic()

    @property
    def tenant(self) -> str:
        return self.key.name

    def caller(self, priority: int = 0, *, decode_seconds: float = 0.0) -> Caller:
        """`decode_seconds` is how long the client will hear nothing after the first token."""
        waits = [] if self.max_wait is None else [self.max_wait]
        if self.timeout is not None:
            waits.append(max(0.0, _TIMEOUT_SHARE * self.timeout - decode_seconds))
        return Caller(self.tenant, self.key.weight, priority, min(waits, default=None))

    def admit(self, *, needs_engine: bool = True, priority: int = 0) -> None:
        """The cheap gate, before any tokenizing: draining, the key's quota, a full engine."""
        gateway = self.gateway
        if self in gateway.calls:
            return
        if gateway.draining:
            message = "The server is shutting down."
            raise ApiError(503, message, code="draining", retry_after=random.uniform(0.5, 1.5))
        self.key.quota.enter()
        gateway.calls.add(self)
        if needs_engine:
            gateway.engine.check_capacity(self.caller(priority))

    async def submit(
        self,
        prompts: Sequence["PromptLike"],
        params: SamplingParams,
        *,
        priority: int = 0,
        streamed: bool = True,
    ) -> Generation:
        """Returns at the first token, so that every refusal is raised before a reply begins."""
        gateway = self.gateway
        self.admit(priority=priority)
        self.check(params, prompts)
        decode_seconds = 0.0 if streamed else gateway.decode_time.decode_seconds(params)
        caller = self.caller(priority, decode_seconds=decode_seconds)
        return await self.track(await gateway.engine.submit(prompts, params, caller), params)

    def check(self, params: SamplingParams, prompts: Sequence["PromptLike"] = ()) -> None:
        """The stated limits. `submit` calls it; call it before any other way into the engine."""
        check_request_size(self.gateway.settings, params, len(prompts))
        lengths = [len(prompt) for prompt in prompts if isinstance(prompt, str)]
        self.gateway.check_text(sum(lengths), "prompt", must_fit=False)
        if params.truncate_prompt_tokens is None:
            self.gateway.check_text(max(lengths, default=0), "prompt")

    async def track(
        self, generation: Generation, params: SamplingParams | None = None
    ) -> Generation:
        """Take charge of a generation that was started with `caller()`; wait for its first token.

        The most that it says it may use is held against the key's quota until it ends.
        """
        self.generations.append(generation)
        self.params = params
        quota, held = self.key.quota, generation.prompt_tokens
        quota.check("tokens")  # others may have been admitted while this one was tokenized
        if params is not None:
            held += (params.max_tokens or 0) * params.width * len(generation.prompts)
        quota.spend("tokens", held)
        generation.add_done_callback(lambda _: quota.spend("tokens", _used(generation) - held))
        await generation.started()
        return generation

    def fail(self, error: Exception) -> ApiError:
        """Note how the call ended, and return what to tell the client."""
        if self.error is None:
            self.error = as_api_error(error)
            self.status = self.error.status
        return self.error

    def abort(self) -> None:
        for generation in self.generations:
            generation.abort()

    def __enter__(self) -> Self:
        current_request_id.set(self.id)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        gateway = self.gateway
        if isinstance(error, Exception):
            self.fail(error)
        elif error is not None and self.error is None:
            self.status = CLIENT_LEFT
        self.abort()
        if self in gateway.calls:
            gateway.calls.remove(self)
            self.key.quota.leave()
            if self.error and self.error.is_refusal:
                self.key.quota.spend("requests", -1)
        gateway.metrics.count_call(self)
        if gateway.tracing and not self.quiet:
            gateway.tracing.record(self)
        self._log()

    def _log(self) -> None:
        level = logging.DEBUG if self.quiet else logging.INFO
        if not logger.isEnabledFor(level):
            return
        fields: dict[str, object] = {
            "request_id": self.id,
            "protocol": self.protocol,
            "route": self.route,
            "status": self.status,
            "key": self.key.name,
            "seconds": round(time.monotonic() - self.began_at, 4),
        }
        if self.error:
            fields["error"] = self.error.code  # never its message, which may quote the request
        for generation in self.generations[-1:]:
            fields["prompt_tokens"] = generation.prompt_tokens
            fields["cached_tokens"] = generation.cached_tokens
            fields["generated_tokens"] = generation.generated_tokens
            if generation.first_token_at is not None:
                fields["first_token_seconds"] = round(generation.first_token_at - self.began_at, 4)
        logger.log(level, "request", extra={"fields": fields})


def _used(generation: Generation) -> int:
    begun = generation.begun_at is not None
    return generation.prompt_tokens + generation.generated_tokens if begun else 0
