"""The session operations that do work, admitted and metered alike for HTTP and gRPC."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.limits import check_limit
from headrace.engine.errors import (
    AbortedError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    SessionNotFoundError,
)
from headrace.engine.frontend.generation import Generation
from headrace.engine.outputs import SessionInfo
from headrace.engine.params import SamplingParams

_LONG_TEXT = 2000  # characters; more are tokenized off the event loop
_MOST_SAMPLED = 1 << 17  # under a window the context does not bound a reply, so this must


async def create(
    ctx: RequestContext,
    name: str | None,
    sink_tokens: int,
    window_tokens: int,
    eos_token_ids: Sequence[int],
) -> SessionInfo:
    ctx.name_model(name)
    model = ctx.model
    ctx.meter()
    if ctx.gateway.models.may_swap(model):
        message = (
            f"{model.name!r} is loaded on demand, so a session would be lost when it gives way."
        )
        raise InvalidRequestError(message, "model")
    check_limit(model.settings, "max_logit_bias", len(eos_token_ids), "EOS ids", "eos_token_ids")
    await ctx.use_model(model)
    return await model.engine.sessions.create(
        ctx.tenant,
        sink_tokens=sink_tokens,
        window_tokens=window_tokens,
        eos_token_ids=eos_token_ids or None,
        adapter=ctx.adapter,
        shared=len(ctx.gateway.keys.names) > 1,
    )


async def find_model(ctx: RequestContext, session_id: str) -> None:
    """Gives the request the model that holds the session, or raises `SessionNotFoundError`."""
    models = ctx.gateway.models
    if not models.is_pool:
        return
    for model in models:
        if model.is_loaded and model.info.generates and not models.may_swap(model):
            with suppress(SessionNotFoundError, GenerationError):  # which end its sessions too
                await model.engine.sessions.info(session_id, ctx.tenant)
                await ctx.use_model(model)
                return
    raise SessionNotFoundError("there is no such session; it may have expired")


async def info(ctx: RequestContext, session_id: str) -> SessionInfo:
    await find_model(ctx, session_id)
    return await ctx.model.engine.sessions.info(session_id, ctx.tenant)


async def close(ctx: RequestContext, session_id: str) -> None:
    await find_model(ctx, session_id)
    await ctx.model.engine.sessions.close(session_id, ctx.tenant)


async def check_model(ctx: RequestContext, session_id: str, name: str | None) -> None:
    """A session keeps its adapter, even one that has been unloaded, and needs no `name`."""
    await find_model(ctx, session_id)
    engine, own = ctx.model.engine, None
    if engine.adapters.slots:
        own = (await engine.sessions.info(session_id, ctx.tenant)).adapter
    if name and name != own:
        model = ctx.gateway.models.find(name)
        if own or model is not ctx.model or name not in model.names:
            message = f"The session was created for {own or ctx.model.name!r}."
            raise InvalidRequestError(message, "model")
    ctx.adapter = own


async def append(
    ctx: RequestContext, session_id: str, text: str | None, token_ids: Sequence[int]
) -> SessionInfo:
    await find_model(ctx, session_id)
    sessions = ctx.model.engine.sessions
    await ctx.admit()
    before = await sessions.info(session_id, ctx.tenant)
    if bool(text) == bool(token_ids):
        raise InvalidRequestError("give either text or token_ids, and not empty", "token_ids")
    if text:
        token_ids = await _tokenize(ctx, text, before)
    try:
        await ctx.run(partial(sessions.append, session_id, token_ids))
    except (AbortedError, OverloadedError, ApiError):
        # Once the tokens are in, a refusal would invite a retry that adds them twice, so
        # whatever is left to compute waits for the next call instead.
        if not ctx.generations:
            raise
    return await sessions.info(session_id, ctx.tenant)


async def generate(
    ctx: RequestContext,
    session_id: str,
    params: SamplingParams,
    *,
    priority: int = 0,
    streamed: bool = True,
) -> tuple[Generation, SessionInfo]:
    """Returns at the first token, with the session as it was before that token."""
    engine = ctx.model.engine
    ctx.check(params)
    if (params.max_tokens or 0) > (most := max(_MOST_SAMPLED, engine.limits.max_model_len)):
        raise InvalidRequestError(f"max_tokens must be at most {most} in one call", "max_tokens")
    start = partial(engine.sessions.generate, session_id, ctx.model.with_defaults(params))
    generation = await ctx.run(start, params, priority=priority, streamed=streamed)
    assert generation.session_before
    return generation, generation.session_before


async def _tokenize(ctx: RequestContext, text: str, session: SessionInfo) -> list[int]:
    """Only the text that opens a history gets a BOS, as a prompt would."""

    def encode() -> list[int]:
        opens = session.history_tokens == 0
        return ctx.model.engine.tokenizer.encode(text, add_special_tokens=opens)

    ctx.model.check_text(len(text), "text", must_fit=not session.window_tokens)
    return await asyncio.to_thread(encode) if len(text) > _LONG_TEXT else encode()
