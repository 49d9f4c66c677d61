"""headrace.v1.Sessions"""

from collections.abc import AsyncIterator

from headrace.app.gateway import sessions
from headrace.app.gateway.context import RequestContext
from headrace.app.rpc.proto import sessions_pb2 as pb
from headrace.app.rpc.sampling import session_params
from headrace.engine.frontend.generation import Generation
from headrace.engine.outputs import Output, SessionInfo
from headrace.engine.params import SamplingParams


class SessionService:
    async def CreateSession(
        self, ctx: RequestContext, request: pb.CreateSessionRequest
    ) -> pb.SessionInfo:
        return _describe(
            await sessions.create(
                ctx,
                request.model,
                request.sink_tokens,
                request.window_tokens,
                request.eos_token_ids,
            )
        )

    async def AppendTokens(
        self, ctx: RequestContext, request: pb.AppendTokensRequest
    ) -> pb.SessionInfo:
        return _describe(
            await sessions.append(ctx, request.session_id, request.text, request.token_ids)
        )

    async def Generate(
        self, ctx: RequestContext, request: pb.GenerateRequest
    ) -> AsyncIterator[pb.GenerateResponse]:
        await sessions.find_model(ctx, request.session_id)
        params = session_params(request.sampling_params, ctx.model)
        generation, before = await sessions.generate(ctx, request.session_id, params)
        return _frames(generation, params, before)

    async def GetSessionInfo(
        self, ctx: RequestContext, request: pb.GetSessionInfoRequest
    ) -> pb.SessionInfo:
        return _describe(await sessions.info(ctx, request.session_id))

    async def CloseSession(
        self, ctx: RequestContext, request: pb.CloseSessionRequest
    ) -> pb.CloseSessionResponse:
        await sessions.close(ctx, request.session_id)
        return pb.CloseSessionResponse()


def _describe(info: SessionInfo) -> pb.SessionInfo:
    return pb.SessionInfo(
        session_id=info.id,
        history_tokens=info.history_tokens,
        cached_tokens=info.cached_tokens,
        cached_bytes=info.cached_bytes,
        dropped_tokens=info.dropped_tokens,
        idle_seconds=info.idle_seconds,
        sink_tokens=info.sink_tokens,
        window_tokens=info.window_tokens,
        eos_token_ids=sorted(info.eos_token_ids),
        adapter=info.adapter or "",
    )


async def _frames(
    generation: Generation, params: SamplingParams, before: SessionInfo
) -> AsyncIterator[pb.GenerateResponse]:
    if before.dropped_tokens:
        yield pb.GenerateResponse(truncated=pb.Truncated(dropped_tokens=before.dropped_tokens))
    async for piece in generation:
        yield pb.GenerateResponse(tokens=_tokens(piece))
    eos = frozenset() if params.ignore_eos else before.eos_token_ids
    done = pb.Done(
        stop_reason=_stop_reason(piece, eos),
        stop_string=piece.stop_reason if isinstance(piece.stop_reason, str) else "",
        generated_tokens=generation.generated_tokens,
        history_tokens=before.history_tokens + generation.generated_tokens,
    )
    yield pb.GenerateResponse(done=done)


def _tokens(piece: Output) -> pb.Tokens:
    logprobs = [
        pb.TokenLogprobs(
            logprob=score.logprob,
            top_token_ids=[token_id for token_id, _ in score.top],
            top_logprobs=[logprob for _, logprob in score.top],
        )
        for score in piece.logprobs or ()
    ]
    return pb.Tokens(token_ids=piece.token_ids, text=piece.text, logprobs=logprobs)


def _stop_reason(last: Output, eos: frozenset[int]) -> pb.StopReason.ValueType:
    if last.finish_reason == "length":
        return pb.STOP_REASON_MAX_TOKENS
    if isinstance(last.stop_reason, str):
        return pb.STOP_REASON_STOP_STRING
    if last.stop_reason is not None:
        return pb.STOP_REASON_STOP_TOKEN
    return pb.STOP_REASON_EOS if last.token_ids[-1] in eos else pb.STOP_REASON_CONSTRAINT
