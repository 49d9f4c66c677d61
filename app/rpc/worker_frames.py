"""A generation, as the frames of the worker protocol's Generate."""

from collections.abc import AsyncIterator, Callable

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from engine.errors import AbortedError
from engine.generation import Generation
from engine.request import Output, PromptReport, TokenLogprobs


async def frames(
    generation: Generation, *, stream: bool, abort_asked: Callable[[], bool]
) -> AsyncIterator[pb.GenerateResponse]:
    """If `stream`, a chunk for each piece of a choice. Then a `complete` for each choice."""
    (prompt,) = generation.prompts
    choices = [Output(index) for index in range(generation.n)]
    try:
        async for piece in generation:
            choice = choices[piece.index]
            if stream:
                yield pb.GenerateResponse(chunk=_chunk(piece, prompt, first=not choice.token_ids))
                piece.logprobs = None
            choice.extend(piece)
    except AbortedError:
        if not abort_asked():  # the server did it, so it is a failure
            raise
    for choice in choices:
        yield pb.GenerateResponse(complete=_complete(choice, prompt, stream))


def _chunk(piece: Output, prompt: PromptReport, *, first: bool) -> pb.GenerateStreamChunk:
    return pb.GenerateStreamChunk(
        index=piece.index,
        token_ids=piece.token_ids,
        prompt_tokens=len(prompt.token_ids),
        completion_tokens=len(piece.token_ids),
        cached_tokens=prompt.cached_tokens,
        output_logprobs=_output_logprobs(piece.logprobs),
        input_logprobs=_input_logprobs(prompt) if first else None,
    )


def _complete(choice: Output, prompt: PromptReport, streamed: bool) -> pb.GenerateComplete:
    stop, began = choice.stop_reason, choice.token_ids or choice.finish_reason
    return pb.GenerateComplete(
        index=choice.index,
        output_ids=choice.token_ids,
        finish_reason=choice.finish_reason or "abort",
        prompt_tokens=len(prompt.token_ids),
        completion_tokens=len(choice.token_ids),
        cached_tokens=prompt.cached_tokens,
        output_logprobs=_output_logprobs(choice.logprobs),
        input_logprobs=_input_logprobs(prompt) if began and not streamed else None,
        matched_token_id=stop if isinstance(stop, int) else None,
        matched_stop_str=stop if isinstance(stop, str) else None,
    )


def _output_logprobs(scores: list[TokenLogprobs] | None) -> pb.OutputLogProbs | None:
    if scores is None:
        return None
    return pb.OutputLogProbs(
        token_ids=[score.token_id for score in scores],
        token_logprobs=[score.logprob for score in scores],
        top_logprobs=[_alternatives(score) for score in scores if score.top],
    )


def _input_logprobs(prompt: PromptReport) -> pb.InputLogProbs | None:
    if (scores := prompt.logprobs) is None:
        return None
    any_alternatives = any(score and score.top for score in scores)
    return pb.InputLogProbs(
        token_ids=prompt.token_ids,
        token_logprobs=[pb.InputTokenLogProb(value=score and score.logprob) for score in scores],
        top_logprobs=[_alternatives(score) for score in scores if any_alternatives],
    )


def _alternatives(score: TokenLogprobs | None) -> pb.TopLogProbs:
    top = score.top if score else []
    return pb.TopLogProbs(
        token_ids=[token_id for token_id, _ in top], values=[logprob for _, logprob in top]
    )
