"""Logprobs in the shape of chat completions and responses."""

from collections.abc import Sequence
from typing import Any

from headrace.app.gateway.vocabulary import Vocabulary
from headrace.engine.outputs import Output, TokenLogprobs

MANY_LOGPROBS = 256  # more are formatted off the event loop


def content_scores(output: Output, eos: frozenset[int]) -> Sequence[TokenLogprobs]:
    """Without the token that ended the reply, which is no part of its content."""
    scores = output.logprobs or []
    if scores and output.finish_reason == "stop":
        last = scores[-1].token_id
        if last in eos or last == output.stop_reason:
            return scores[:-1]
    return scores


def chat_logprobs(scores: Sequence[TokenLogprobs], vocabulary: Vocabulary) -> list[dict[str, Any]]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        spelled = vocabulary.token_bytes(token_id)
        return {"token": vocabulary.token_name(token_id), "logprob": logprob, "bytes": [*spelled]}

    return [
        entry(score.token_id, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
        for score in scores
    ]
