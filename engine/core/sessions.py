"""Contexts that outlive a request, so that each turn pays for its new tokens only."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from headrace.engine.cache.context import Context
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.cache.policies import UNLIMITED, SinkWindow
from headrace.engine.checkpoints.adapters.adapter import Adapter
from headrace.engine.core.input_processor import InputProcessor, PromptInput
from headrace.engine.core.messages import (
    CloseSession,
    Command,
    ContinueSession,
    CreateSession,
    GetSession,
)
from headrace.engine.core.validation import Validator
from headrace.engine.errors import (
    InvalidRequestError,
    SessionBusyError,
    SessionLimitError,
    SessionNotFoundError,
)
from headrace.engine.info import EngineDescription
from headrace.engine.options import EngineOptions
from headrace.engine.outputs import SessionInfo
from headrace.engine.params import SamplingParams

_MOST_UNCOMPUTED = 1 << 20  # tokens that a windowed session may have been given and not yet run


@dataclass(eq=False)
class _Session:
    id: str
    context: Context
    eos: frozenset[int]
    on_idle: Callable[["_Session"], None]
    adapter: Adapter | None
    adapter_name: str | None
    last_used: float = field(default_factory=time.monotonic)
    preparing: bool = False
    generation_id: int | None = None
    returned: asyncio.Event | None = None  # set once no step uses the context
    expiry: asyncio.TimerHandle | None = None

    def take_back(self) -> None:
        self.on_idle(self)


class SessionManager:
    def __init__(
        self,
        description: EngineDescription,
        options: EngineOptions,
        cache: KVCacheManager,
        inputs: InputProcessor,
    ) -> None:
        self._info, self._limits = description.info, description.limits
        self._options = options
        self._cache = cache
        self._validator = Validator(self._info, self._limits, options.max_logprobs)
        self._inputs = inputs
        self._sessions: dict[str, _Session] = {}

    def __len__(self) -> int:
        return len(self._sessions)

    async def execute(self, command: Command[object]) -> SessionInfo | None:
        match command:
            case CreateSession():
                return self._create(command)
            case GetSession(session_id, tenant):
                return self._describe(self._find(session_id, tenant))
            case CloseSession(session_id, tenant):
                self._close(self._find(session_id, tenant))
                return None
            case ContinueSession():
                return await self._continue(command)
        raise TypeError(f"the engine has no command {type(command).__name__}")

    def _create(self, command: CreateSession) -> SessionInfo:
        sinks, window, eos = command.sink_tokens, command.window_tokens, command.eos_token_ids
        self._validator.check_params(SamplingParams())
        self._validator.check_token_ids(eos or (), "eos_token_ids")
        self._check_window(sinks, window)
        policy = SinkWindow(self._limits.block_size, sinks, window) if window else None
        adapter = self._inputs.adapters.find(command.adapter)
        digest = adapter.digest if adapter else b""
        context = self._cache.new_context(command.tenant, policy=policy, adapter=digest)
        self._check_room(context, shared=command.shared)
        eos = self._info.eos_token_ids if eos is None else eos
        context.owner = session = _Session(
            f"sess_{secrets.token_hex(16)}", context, eos, self._on_idle, adapter, command.adapter
        )
        self._sessions[session.id] = session
        self._on_idle(session)
        return self._describe(session)

    def _describe(self, session: _Session) -> SessionInfo:
        context, limits, policy = session.context, self._limits, session.context.sink_window
        sinks, window = (policy.sinks, policy.window) if policy else (0, 0)
        dropped = max(0, context.length - sinks - window) if window else 0
        blocks = sum(len(table.held) for table in context.tables)
        state = limits.state_bytes if blocks else 0
        return SessionInfo(
            session.id,
            history_tokens=context.length,
            cached_tokens=max(0, context.computed - dropped),
            cached_bytes=blocks * (limits.cache_bytes // limits.cache_blocks) + state,
            dropped_tokens=dropped,
            idle_seconds=0.0 if self._is_busy(session) else time.monotonic() - session.last_used,
            sink_tokens=sinks,
            window_tokens=window,
            eos_token_ids=session.eos,
            adapter=session.adapter_name,
        )

    async def _continue(self, command: ContinueSession) -> SessionInfo:
        session, params = self._find(command.session_id, command.caller.tenant), command.params
        context, token_ids = session.context, command.token_ids
        self._validator.check_params(params)
        if params.cache_salt:
            message = "cache_salt cannot change a session, whose blocks are already named"
            raise InvalidRequestError(message, "cache_salt")
        if params.adapter not in (None, session.adapter_name):
            raise InvalidRequestError("a session keeps the adapter that it began with", "adapter")
        self._validator.check_token_ids(token_ids, "token_ids")
        with self._claim(session):
            constraint = await self._inputs.constraints.create(params, session.eos, context.tenant)
            if session.returned is not None:  # a cancelled call's last step may be in flight
                await session.returned.wait()
            before = self._describe(session)
            if token_ids:
                self._check_append(context, len(token_ids))
                context.append_prompt(token_ids)
            max_tokens = 0 if token_ids else self._max_tokens(context, params)
            try:
                self._inputs.start(
                    command.id,
                    [PromptInput(context, len(token_ids), max_tokens, adapter=session.adapter)],
                    params,
                    command.caller,
                    session.eos,
                    constraint,
                    may_expire=not token_ids,  # appended tokens cannot be refused after all
                )
            except Exception:
                if token_ids:
                    context.truncate(before.history_tokens)
                raise
            self._cache.idle.pop(context, None)
            session.generation_id, session.returned = command.id, asyncio.Event()
            return before

    def _check_append(self, context: Context, count: int) -> None:
        if not context.sink_window:
            self._validator.check_length(context.length + count, 0)
        elif context.length + count - context.computed > _MOST_UNCOMPUTED:
            message = f"at most {_MOST_UNCOMPUTED} tokens can be appended at once"
            raise InvalidRequestError(message, "token_ids")

    def _max_tokens(self, context: Context, params: SamplingParams) -> int:
        if not context.length:
            raise InvalidRequestError("the session is empty: append tokens first")
        if context.sink_window:
            return params.max_tokens or self._limits.max_model_len
        self._validator.check_length(context.length, params.max_tokens or 1)
        return self._validator.max_tokens(params, context.length)

    def _close(self, session: _Session) -> None:
        with self._claim(session):
            del self._sessions[session.id]
        if session.expiry:
            session.expiry.cancel()
        if session.returned is None:
            self._cache.release(session.context)

    def _find(self, session_id: str, tenant: str) -> _Session:
        session = self._sessions.get(session_id)
        if session is None or session.context.tenant != tenant:
            raise SessionNotFoundError("there is no such session; it may have expired")
        return session

    def _is_busy(self, session: _Session) -> bool:
        return session.preparing or self._inputs.is_open(session.generation_id)

    @contextmanager
    def _claim(self, session: _Session) -> Iterator[None]:
        if self._is_busy(session):
            raise SessionBusyError("the session is in use by another call")
        session.preparing = True
        try:
            yield
        finally:
            session.preparing = False

    def _on_idle(self, session: _Session) -> None:
        """Takes a session's context back from the scheduler, and restarts its expiry timer."""
        if session.returned is not None:
            session.returned.set()
        session.generation_id = session.returned = None
        if session.id not in self._sessions:
            self._cache.release(session.context)
            return
        if session.context.recomputable:
            self._cache.idle[session.context] = None
        session.last_used = time.monotonic()
        self._expire_later(session)

    def _expire_later(self, session: _Session) -> None:
        def expire() -> None:
            if self._is_busy(session):
                self._expire_later(session)
            else:
                self._close(session)

        if session.expiry:
            session.expiry.cancel()
        session.expiry = asyncio.get_running_loop().call_later(self._options.session_ttl, expire)

    def _check_window(self, sinks: int, window: int) -> None:
        if window < 0:
            raise InvalidRequestError("window_tokens must not be negative", "window_tokens")
        if sinks < 0 or (sinks and not window):
            raise InvalidRequestError("sink_tokens must be 0, or more with a window", "sink_tokens")
        if window and not self._info.rotary:
            message = "a window needs a model with rotary positions"
            raise InvalidRequestError(message, "window_tokens")
        if window and self._limits.state_slots:
            message = "a window needs a model without recurrent layers, which cannot drop a token"
            raise InvalidRequestError(message, "window_tokens")
        if sinks + window > self._limits.max_model_len:
            message = f"sinks and window must fit the context of {self._limits.max_model_len}"
            raise InvalidRequestError(message, "window_tokens")

    def _check_room(self, context: Context, *, shared: bool) -> None:
        """Sessions are never preempted, so a tenant that took them all would lock others out."""
        contexts = [context, *(session.context for session in self._sessions.values())]
        own = [each for each in contexts if each.tenant == context.tenant]
        most_blocks, most_sessions = self._limits.cache_blocks // 2, self._options.max_sessions
        if context.sink_window and self._reserved_blocks(contexts) > most_blocks:
            raise SessionLimitError(
                "windowed sessions may reserve half the cache, and this one would pass that"
            )
        if len(contexts) > most_sessions:
            raise SessionLimitError(f"there are already {most_sessions} sessions")
        if not shared or len(own) == 1:
            return
        free_blocks = most_blocks - self._reserved_blocks(contexts)
        if len(own) > most_sessions - len(contexts) or (
            context.sink_window and self._reserved_blocks(own) > free_blocks
        ):
            raise SessionLimitError(
                "a key may take half of the room for sessions that other keys leave: close one"
            )

    def _reserved_blocks(self, contexts: list[Context]) -> int:
        return sum(self._cache.peak_blocks(c, UNLIMITED) for c in contexts if c.sink_window)
