"""The session operations that do work, admitted and metered alike for HTTP and gRPC."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from app.access.limits import check_limit
from app.call import Call
from app.errors import ApiError
from engine.errors import AbortedError, InvalidRequestError, OverloadedError
from engine.generation import Generation
from engine.params import SamplingParams

if TYPE_CHECKING:
    from engine.sessions import SessionInfo

_LONG_TEXT = 2000  # characters; more are tokenized off the event loop
_MOST_SAMPLED = 1 << 17  # under a window the context does not bound a reply, so this must


def create(
    call: Call, sink_tokens: int, window_tokens: int, eos_token_ids: Sequence[int]
) -> "SessionInfo":
    gateway = call.gateway
    call.admit(needs_engine=False)
    check_limit(gateway.settings, "max_logit_bias", len(eos_token_ids), "EOS ids", "eos_token_ids")
    return gateway.engine.sessions.create(
        call.tenant,
        sink_tokens=sink_tokens,
        window_tokens=window_tokens,
        eos_token_ids=eos_token_ids or None,
    )


async def append(
    call: Call, session_id: str, text: str | None, token_ids: Sequence[int]
) -> "SessionInfo":
    sessions = call.gateway.engine.sessions
    call.admit()
    before = sessions.info(session_id, call.tenant)
    if bool(text) == bool(token_ids):
        raise InvalidRequestError("give either text or token_ids, and not empty", "token_ids")
    if text:
        token_ids = await _tokenize(call, text, before)
        call.key.quota.check("tokens")  # the last moment at which a refusal adds nothing
    generation = await sessions.append(session_id, token_ids, call.caller())
    # The tokens are in. A refusal now would invite a retry that adds them twice, so
    # whatever is left to compute waits for the next call instead.
    with suppress(AbortedError, OverloadedError, ApiError):
        await call.track(generation)
    return sessions.info(session_id, call.tenant)


async def generate(
    call: Call, session_id: str, params: SamplingParams, *, priority: int = 0, streamed: bool = True
) -> tuple[Generation, "SessionInfo"]:
    """Returns at the first token, with the session as it was before that token."""
    gateway = call.gateway
    call.admit(priority=priority)
    call.check(params)
    if (params.max_tokens or 0) > (most := max(_MOST_SAMPLED, gateway.engine.limits.max_model_len)):
        raise InvalidRequestError(f"max_tokens must be at most {most} in one call", "max_tokens")
    decode_seconds = 0.0 if streamed else gateway.pace.decode_seconds(params)
    caller = call.caller(priority, decode_seconds=decode_seconds)
    generation = await gateway.engine.sessions.generate(session_id, params, caller)
    before = gateway.engine.sessions.info(session_id, call.tenant)
    return await call.track(generation, params), before


async def _tokenize(call: Call, text: str, session: "SessionInfo") -> list[int]:
    """Only the text that opens a history gets a BOS, as a prompt would."""

    def encode() -> list[int]:
        opens = session.history_tokens == 0
        return call.gateway.engine.tokenizer.encode(text, add_special_tokens=opens)

    call.gateway.check_text(len(text), "text", must_fit=not session.window_tokens)
    return await asyncio.to_thread(encode) if len(text) > _LONG_TEXT else encode()
