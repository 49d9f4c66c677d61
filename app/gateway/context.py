"""One request of any protocol: the one way to read its key, admit it and submit it."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from headrace.app.errors import ApiError, as_api_error, current_request_id
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.limits import bound_reply, check_request_size
from headrace.app.gateway.served_model import Job, ServedModel
from headrace.app.telemetry.record import RequestRecord
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.async_engine import AsyncEngine, PromptLike
from headrace.engine.frontend.generation import Generation
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.executor import current_tenant

CLIENT_LEFT = 499  # nginx's status for it; only logs and metrics see it

_TIMEOUT_SHARE = 0.9  # a late refusal must reach the client before it gives up
_LONGEST_SILENCE = 5.0  # seconds before a stream's headers go out without a first token
_BEGUN_POLL = 0.25  # seconds


class RequestContext(RequestRecord):
    """Use it in a `with` block. Closing it aborts whatever it started and left."""

    def __init__(self, gateway: Gateway, protocol: str, route: str, request_id: str | None) -> None:
        self.gateway = gateway
        self.model = gateway.models.find(None)  # until `choose_model`
        self.key = gateway.keys.anonymous
        super().__init__(self.key.name, protocol, route, request_id)
        self.arrived_at = self.began_at  # all of it; the wait counts from then
        self.max_wait: float | None = None  # seconds that the client allows for the first token
        self.timeout: float | None = None  # seconds of silence after which the client leaves
        self.kv_ticket = ""  # a prefill worker's, as a router passed it on

    def identify(self, headers: Mapping[str, str], *, public: bool = False) -> None:
        """Read the key, unless the route is `public`, and what else every protocol may send."""
        if not public:
            self.key = self.gateway.keys.authenticate(headers)
            self.tenant = self.key.name
            current_tenant.set(self.tenant)
        self.traceparent = headers.get("traceparent")
        if (max_wait := headers.get("x-max-wait-ms")) is not None:
            if (milliseconds := read_duration(max_wait)) is None:
                message = "X-Max-Wait-Ms must be a number of milliseconds, 0 or more"
                raise InvalidRequestError(message, "X-Max-Wait-Ms")
            self.max_wait = milliseconds / 1000

    def name_model(self, name: str | None, job: Job = "generate") -> None:
        """Resolves a request's `model` field to a served model, and perhaps one of its adapters."""
        self.model = model = self.gateway.models.find(name, job)
        self.adapter = name if name and name not in model.names else None
        self.count_under(model)

    def count_under(self, model: ServedModel) -> None:
        """Has logs and metrics name the model, on a server that has several."""
        self.model_label = model.name if self.gateway.models.is_pool else ""

    async def choose_model(self, name: str | None, job: Job = "generate") -> None:
        """As `name_model`, for a request that needs the model loaded."""
        self.name_model(name, job)
        await self.use_model(self.model)

    async def use_model(self, model: ServedModel) -> None:
        """Waits until the model is loaded, and keeps it so for as long as the request needs it."""
        models, self.model = self.gateway.models, model
        if models.is_pool:
            self.count_under(model)
            models.release(self)
            await models.hold(model, self, self._caller(0))

    @property
    def model_name(self) -> str:
        return self.adapter or self.model.name

    def response_headers(self) -> dict[str, str]:
        headers = {"x-request-id": self.id, **self.key.quota.headers()}
        if keywords := {word for each in self.generations for word in each.passed_over}:
            headers["x-schema-passed-over"] = ", ".join(sorted(keywords))
        return headers

    def meter(self) -> None:
        """Count the request against its key's quota, once. Refused while the server drains."""
        if self in self.gateway.requests:
            return
        if self.gateway.draining:
            message = "The server is shutting down."
            raise ApiError(503, message, code="draining", retry_after=random.uniform(0.5, 1.5))
        self.key.quota.enter()
        self.gateway.requests.add(self)

    def release(self) -> None:
        """Gives back its place among the key's requests, though its reply may go on."""
        self.gateway.models.release(self)
        if self in self.gateway.requests:
            self.gateway.requests.remove(self)
            self.key.quota.leave()

    async def admit(self, priority: int = 0) -> None:
        """The cheap gate, before any tokenizing: `meter`, and then a full engine."""
        if self not in self.gateway.requests:
            self.meter()
            await self.check_capacity(self.model, priority)

    async def check_capacity(self, model: ServedModel, priority: int) -> None:
        if model.is_loaded and not model.engine.fault():
            await model.engine.check_capacity(self._caller(priority))

    def check(self, params: SamplingParams, prompts: Sequence[PromptLike] = ()) -> None:
        """The stated limits. `submit` calls it; call it earlier to spare work on a prompt."""
        check_request_size(self.model.settings, params, len(prompts))
        lengths = [len(prompt) for prompt in prompts if isinstance(prompt, str)]
        self.model.check_text(sum(lengths), "prompt", must_fit=False)
        if params.truncate_prompt_tokens is None:
            self.model.check_text(max(lengths, default=0), "prompt")

    async def submit(
        self,
        prompts: Sequence[PromptLike],
        params: SamplingParams,
        *,
        priority: int = 0,
        streamed: bool = True,
        echo: bool = False,
    ) -> Generation:
        """`run`, for a generation from prompts. With `echo`, each choice repeats its prompt."""
        engine, settings = self.model.engine, self.model.settings
        self.check(params, prompts)
        await self.admit(priority)
        tokenized = await engine.tokenize(prompts)
        lengths = [len(prompt.token_ids) for prompt in tokenized]
        echo = echo or params.prompt_logprobs is not None
        params = bound_reply(settings, params, lengths, engine.limits.max_model_len, echo=echo)
        params = replace(params, adapter=self.adapter) if self.adapter else params
        start = partial(engine.submit, tokenized, self.model.with_defaults(params))
        return await self.run(start, params, priority=priority, streamed=streamed)

    async def run(
        self,
        start: Callable[[Caller], Awaitable[Generation]],
        params: SamplingParams | None = None,
        *,
        priority: int = 0,
        streamed: bool = True,
    ) -> Generation:
        """Every way into the engine goes through here. `params` is None if nothing is sampled.

        Returns at the first token, so that every refusal is raised before a reply begins; a
        slow HTTP stream returns earlier, once it is past refusing. The most that the generation
        may use is held against the key's quota until it ends.
        """
        await self.admit(priority)
        quota = self.key.quota
        quota.check("tokens")  # the last moment at which a refusal leaves a session as it was
        silence = 0.0 if streamed or not params else self.model.decode_time.decode_seconds(params)
        generation = await start(self._caller(priority, silence))
        self.generations.append(generation)
        self.params = params
        quota.check("tokens")  # others may have been accepted meanwhile
        most = _most_used(generation, params, self.model.engine)
        settle = quota.hold(most, background=generation.caller.background)
        generation.add_done_callback(lambda _: settle(_used(generation)))
        if streamed and params and self.protocol == "http":
            await self._started_or_slow(generation)
        else:
            await generation.started()
        return generation

    async def _started_or_slow(self, generation: Generation) -> None:
        """Clients and proxies give up on a stream that is silent through a long prefill."""
        while True:
            wait = self.began_at + _LONGEST_SILENCE - time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(max(wait, _BEGUN_POLL)):
                    return await generation.started()
            if generation.begun_at is not None:  # so it can no longer be refused
                return None

    def fail(self, error: Exception) -> ApiError:
        """Note how the request ended, and return what to tell the client."""
        if self.error is None:
            self.error = as_api_error(error)
            self.status = self.error.status
        return self.error

    def __enter__(self) -> Self:
        current_request_id.set(self.id)
        current_tenant.set(self.tenant)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        gateway = self.gateway
        if isinstance(error, Exception):
            self.fail(error)
        elif error is not None and self.error is None:
            self.status = CLIENT_LEFT
        self.abort()
        if self in gateway.requests and self.error and self.error.is_refusal:
            self.key.quota.spend("requests", -1)
        self.release()
        gateway.metrics.count_request(self)
        if gateway.tracing and not self.quiet:
            gateway.tracing.record(self, self.model_name)
        self.log()

    def _caller(self, priority: int, decode_seconds: float = 0.0) -> Caller:
        """`decode_seconds` is how long the client will hear nothing after the first token."""
        waits = [] if self.max_wait is None else [self.max_wait]
        if self.timeout is not None:
            waits.append(max(0.0, _TIMEOUT_SHARE * self.timeout - decode_seconds))
        max_wait = min(waits, default=None)
        return Caller(
            self.tenant,
            self.key.weight,
            priority,
            max_wait,
            arrived_at=self.arrived_at,
            kv_ticket=self.kv_ticket,
        )


def read_duration(text: str | None) -> float | None:
    """None unless it is a finite number, 0 or more."""
    with suppress(ValueError):
        if 0 <= (number := float(text or "")) < math.inf:
            return number
    return None


def _most_used(generation: Generation, params: SamplingParams | None, engine: AsyncEngine) -> int:
    """Without `max_tokens`, each sequence may fill the context."""
    if params is None:
        return generation.prompt_tokens
    context = engine.limits.max_model_len
    longest = int(engine.info.sampling_defaults.get("max_new_tokens", context))
    if params.max_tokens is None:
        replies = sum(min(context - len(each.token_ids), longest) for each in generation.prompts)
    else:
        replies = params.max_tokens * len(generation.prompts)
    return generation.prompt_tokens + replies * params.width


def _used(generation: Generation) -> int:
    begun = generation.begun_at is not None
    return generation.prompt_tokens + generation.generated_tokens if begun else 0
