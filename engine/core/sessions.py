"""Contexts that outlive a request, so that each turn pays for its new tokens only."""

import asyncio
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from headrace.engine.cache.context import Context
from headrace.engine.core.input_processor import Entry, Intake
from headrace.engine.core.startup import Assembly
from headrace.engine.errors import (
    InvalidRequestError,
    SessionBusyError,
    SessionLimitError,
    SessionNotFoundError,
)
from headrace.engine.frontend.generation import Generation
from headrace.engine.frontend.validation import Validator
from headrace.engine.inputs import Caller
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.queues import Seating

_MOST_UNCOMPUTED = 1 << 20  # tokens that a windowed session may have been given and not yet run


@dataclass(frozen=True)
class SessionInfo:
    id: str
    history_tokens: int
    cached_tokens: int  # those that the next token can see and that need no computing
    cached_bytes: int
    dropped_tokens: int  # those that have left the window
    idle_seconds: float
    sink_tokens: int
    window_tokens: int  # 0: it attends to everything
    eos_token_ids: frozenset[int]


@dataclass(eq=False)
class _Session:
    id: str
    context: Context
    eos: frozenset[int]
    last_used: float = field(default_factory=time.monotonic)
    preparing: bool = False
    generation: Generation | None = None
    returned: asyncio.Event | None = None  # set once no step uses the context
    expiry: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return self.preparing or (self.generation is not None and self.generation.ended_at is None)


class Sessions:
    def __init__(
        self,
        parts: Assembly,
        options: EngineOptions,
        seating: Seating,
        validator: Validator,
        intake: Intake,
    ) -> None:
        self._info, self._limits = parts.info, parts.limits
        self._options = options
        self._seating = seating
        self._validator = validator
        self._intake = intake
        self._sessions: dict[str, _Session] = {}

    def __len__(self) -> int:
        return len(self._sessions)

    def create(
        self,
        tenant: str = "",
        *,
        sink_tokens: int = 0,
        window_tokens: int = 0,
        eos_token_ids: Collection[int] | None = None,
    ) -> SessionInfo:
        """Without a window, it attends to everything up to the context length."""
        self._validator.check_params(SamplingParams())
        self._validator.check_token_ids(eos_token_ids or (), "eos_token_ids")
        self._check_window(sink_tokens, window_tokens)
        context = Context(self._seating.pool, self._info, tenant, (), sink_tokens, window_tokens)
        if window_tokens:
            self._check_reservation(context)
        if len(self._sessions) >= self._options.max_sessions:
            raise SessionLimitError(f"there are already {self._options.max_sessions} sessions")
        eos = self._info.eos_token_ids if eos_token_ids is None else frozenset(eos_token_ids)
        session = _Session(f"sess_{secrets.token_hex(16)}", context, eos)
        self._sessions[session.id] = session
        self._rest(session)
        return self.info(session.id, tenant)

    def info(self, session_id: str, tenant: str = "") -> SessionInfo:
        session = self._find(session_id, tenant)
        context, limits = session.context, self._limits
        dropped = max(0, context.length - context.sinks - context.window) if context.window else 0
        return SessionInfo(
            session.id,
            history_tokens=context.length,
            cached_tokens=max(0, context.computed + context.dropped - dropped),
            cached_bytes=len(context.blocks) * (limits.cache_bytes // limits.cache_blocks),
            dropped_tokens=dropped,
            idle_seconds=0.0 if session.busy else time.monotonic() - session.last_used,
            sink_tokens=context.sinks,
            window_tokens=context.window,
            eos_token_ids=session.eos,
        )

    async def append(
        self,
        session_id: str,
        token_ids: Sequence[int],
        caller: Caller,
        *,
        prompt_logprobs: int | None = None,
    ) -> Generation:
        """Add tokens to the history, and compute them. If this returns, they have been added.

        Aborting the generation only leaves the computing to the next call.
        """
        session = self._find(session_id, caller.tenant)
        params = SamplingParams(max_tokens=0, prompt_logprobs=prompt_logprobs)
        self._validator.check_params(params)
        if not token_ids:
            raise InvalidRequestError("there is nothing to append", "token_ids")
        self._validator.check_token_ids(token_ids, "token_ids")
        with self._claim(session):
            context = await self._context(session)
            before = len(context.tokens)
            if not context.window:
                self._validator.check_length(before + len(token_ids), 0)
            elif before + len(token_ids) - context.computed > _MOST_UNCOMPUTED:
                message = f"at most {_MOST_UNCOMPUTED} tokens can be appended at once"
                raise InvalidRequestError(message, "token_ids")
            context.append_prompt(token_ids)
            try:
                entry = self._entry(session, list(token_ids), 0)
                generation = self._intake.start([entry], params, caller, may_expire=False)
            except Exception:
                context.truncate(before)
                raise
            return self._lend(session, generation)

    async def generate(self, session_id: str, params: SamplingParams, caller: Caller) -> Generation:
        """Continue the history. What is sampled joins it, EOS included, read or not."""
        session = self._find(session_id, caller.tenant)
        self._validator.check_params(params)
        _check_session_params(params)
        with self._claim(session):
            constraint = await self._intake.constraint(params, session.eos)
            context = await self._context(session)
            if not context.length:
                raise InvalidRequestError("the session is empty: append tokens first")
            if context.window:
                max_tokens = params.max_tokens or self._limits.max_model_len
            else:
                self._validator.check_length(context.length, params.max_tokens or 1)
                max_tokens = self._validator.max_tokens(params, context.length)
            entry = self._entry(session, [], max_tokens)
            generation = self._intake.start([entry], params, caller, session.eos, constraint)
            return self._lend(session, generation)

    def close(self, session_id: str, tenant: str = "") -> None:
        session = self._find(session_id, tenant)
        with self._claim(session):
            del self._sessions[session_id]
        if session.expiry:
            session.expiry.cancel()
        if session.returned is None:
            self._discard(session.context)

    def _find(self, session_id: str, tenant: str) -> _Session:
        session = self._sessions.get(session_id)
        if session is None or session.context.tenant != tenant:
            raise SessionNotFoundError("there is no such session; it may have expired")
        return session

    @contextmanager
    def _claim(self, session: _Session) -> Iterator[None]:
        if session.busy:
            raise SessionBusyError("the session is in use by another call")
        session.preparing = True
        try:
            yield
        finally:
            session.preparing = False

    async def _context(self, session: _Session) -> Context:
        """A cancelled call's last step may still be in flight."""
        if session.returned is not None:
            await session.returned.wait()
        return session.context

    def _entry(self, session: _Session, token_ids: list[int], max_tokens: int) -> Entry:
        return Entry(session.context, token_ids, max_tokens, hand_back=lambda: self._rest(session))

    def _lend(self, session: _Session, generation: Generation) -> Generation:
        self._seating.parked.pop(session.context, None)
        session.generation, session.returned = generation, asyncio.Event()
        return generation

    def _rest(self, session: _Session) -> None:
        """The context is back from the scheduler."""
        if session.returned is not None:
            session.returned.set()
        session.generation = session.returned = None
        if session.id not in self._sessions:
            self._discard(session.context)
            return
        if not session.context.window:
            self._seating.parked[session.context] = None
        session.last_used = time.monotonic()
        self._expire_later(session)

    def _expire_later(self, session: _Session) -> None:
        def expire() -> None:
            if session.busy:
                self._expire_later(session)
            else:
                self.close(session.id, session.context.tenant)

        if session.expiry:
            session.expiry.cancel()
        session.expiry = asyncio.get_running_loop().call_later(self._options.session_ttl, expire)

    def _discard(self, context: Context) -> None:
        self._seating.parked.pop(context, None)
        context.release()

    def _check_window(self, sinks: int, window: int) -> None:
        if window < 0:
            raise InvalidRequestError("window_tokens must not be negative", "window_tokens")
        if sinks < 0 or (sinks and not window):
            raise InvalidRequestError("sink_tokens must be 0, or more with a window", "sink_tokens")
        if window and not self._info.rotary:
            message = "a window needs a model with rotary positions"
            raise InvalidRequestError(message, "window_tokens")
        if sinks + window > self._limits.max_model_len:
            message = f"sinks and window must fit the context of {self._limits.max_model_len}"
            raise InvalidRequestError(message, "window_tokens")

    def _check_reservation(self, context: Context) -> None:
        contexts = [context, *(session.context for session in self._sessions.values())]
        reserved = sum(other.reserved_blocks for other in contexts if other.window)
        if reserved > self._limits.cache_blocks // 2:
            raise SessionLimitError(
                "windowed sessions may reserve half the cache, and this one would pass that"
            )


def _check_session_params(params: SamplingParams) -> None:
    if params.max_tokens == 0:
        raise InvalidRequestError("max_tokens must be at least 1 in a session", "max_tokens")
    refused = {
        "n": params.n > 1,
        "best_of": params.width > 1,
        "use_beam_search": params.use_beam_search,
        "prompt_logprobs": params.prompt_logprobs is not None,
        "truncate_prompt_tokens": params.truncate_prompt_tokens is not None,
    }
    for name, given in refused.items():
        if given:
            raise InvalidRequestError(f"{name} cannot be used with a session's one history", name)
