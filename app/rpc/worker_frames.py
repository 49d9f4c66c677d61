"""A generation, as the frames of the worker protocol's Generate."""

import asyncio
from collections.abc import AsyncIterator, Callable

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from headrace.engine.errors import AbortedError
from headrace.engine.frontend.generation import Generation
from headrace.engine.outputs import Output, PromptReport, TokenLogprobs

_MANY_SCORES = 256  # more are formatted off the event loop


async def frames(
    generation: Generation, *, stream: bool, abort_asked: Callable[[], bool]
) -> AsyncIterator[pb.GenerateResponse]:
    """If `stream`, a chunk for each piece of a choice. Then a `complete` for each choice."""
    (prompt,) = generation.prompts
    choices = [Output(index) for index in range(generation.n)]
    prompt_scores = None
    if prompt.logprobs is not None and generation.first_token_at is not None:
        prompt_scores = await asyncio.to_thread(_input_logprobs, prompt.token_ids, prompt.logprobs)
    try:
        async for piece in generation:
            choice = choices[piece.index]
            if stream:
                yield await _frame(
                    _chunk, piece, prompt, None if choice.token_ids else prompt_scores
                )
                piece.logprobs = None
            choice.extend(piece)
    except AbortedError:
        if not abort_asked():  # the server did it, so it is a failure
            raise
    for choice in choices:
        yield await _frame(_complete, choice, prompt, None if stream else prompt_scores)


async def _frame(
    build: Callable[[Output, PromptReport, pb.InputLogProbs | None], pb.GenerateResponse],
    output: Output,
    prompt: PromptReport,
    prompt_scores: pb.InputLogProbs | None,
) -> pb.GenerateResponse:
    if len(output.logprobs or ()) > _MANY_SCORES:
        return await asyncio.to_thread(build, output, prompt, prompt_scores)
    return build(output, prompt, prompt_scores)


def _chunk(
    piece: Output, prompt: PromptReport, prompt_scores: pb.InputLogProbs | None
) -> pb.GenerateResponse:
    chunk = pb.GenerateStreamChunk(
        index=piece.index,
        token_ids=piece.token_ids,
        prompt_tokens=len(prompt.token_ids),
        completion_tokens=len(piece.token_ids),
        cached_tokens=prompt.cached_tokens,
        output_logprobs=_output_logprobs(piece.logprobs),
        input_logprobs=prompt_scores,
    )
    return pb.GenerateResponse(chunk=chunk)


def _complete(
    choice: Output, prompt: PromptReport, prompt_scores: pb.InputLogProbs | None
) -> pb.GenerateResponse:
    stop = choice.stop_reason
    complete = pb.GenerateComplete(
        index=choice.index,
        output_ids=choice.token_ids,
        finish_reason=choice.finish_reason or "abort",
        prompt_tokens=len(prompt.token_ids),
        completion_tokens=len(choice.token_ids),
        cached_tokens=prompt.cached_tokens,
        output_logprobs=_output_logprobs(choice.logprobs),
        input_logprobs=prompt_scores,
        matched_token_id=stop if isinstance(stop, int) else None,
        matched_stop_str=stop if isinstance(stop, str) else None,
    )
    return pb.GenerateResponse(complete=complete)


def _output_logprobs(scores: list[TokenLogprobs] | None) -> pb.OutputLogProbs | None:
    if scores is None:
        return None
    return pb.OutputLogProbs(
        token_ids=[score.token_id for score in scores],
        token_logprobs=[score.logprob for score in scores],
        top_logprobs=[_alternatives(score) for score in scores if score.top],
    )


def _input_logprobs(token_ids: list[int], scores: list[TokenLogprobs | None]) -> pb.InputLogProbs:
    any_alternatives = any(score and score.top for score in scores)
    return pb.InputLogProbs(
        token_ids=token_ids,
        token_logprobs=[pb.InputTokenLogProb(value=score and score.logprob) for score in scores],
        top_logprobs=[_alternatives(score) for score in scores if any_alternatives],
    )


def _alternatives(score: TokenLogprobs | None) -> pb.TopLogProbs:
    top = score.top if score else []
    return pb.TopLogProbs(
        token_ids=[token_id for token_id, _ in top], values=[logprob for _, logprob in top]
    )
