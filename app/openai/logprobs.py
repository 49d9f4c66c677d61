"""Logprobs in the shapes of /v1/completions: OpenAI's four lists, and vLLM's prompt_logprobs."""

import codecs
from collections.abc import Collection, Sequence
from typing import Any

from headrace.app.gateway.vocabulary import Vocabulary
from headrace.engine.outputs import PromptReport, TokenLogprobs

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Offsets:
    """Where in a growing text each token starts. Parts of one character share its place."""

    def __init__(self, vocabulary: Vocabulary, start: int, unseen: Collection[int]) -> None:
        self._vocabulary = vocabulary
        self._position = start
        self._unseen = unseen  # tokens that add nothing to the text
        self._decoder = _Utf8Decoder(errors="replace")

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._position)
            if token_id not in self._unseen:
                self._position += len(self._decoder.decode(self._vocabulary.token_bytes(token_id)))
        return offsets


def offsets_in(text: str, token_ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """For a known text, which lacks what the tokenizer added: a BOS, or a space at the start."""
    decoder, position, offsets = _Utf8Decoder(errors="replace"), 0, []
    for token_id in token_ids:
        offsets.append(position)
        piece = decoder.decode(vocabulary.token_bytes(token_id))
        for spelling in (piece, piece.removeprefix(" ")):
            if text.startswith(spelling, position):
                position += len(spelling)
                break
        else:  # a normalizer changed it, unless it was added before the text
            position = min(len(text), position + len(piece)) if position else 0
    return offsets


def completion_logprobs(
    token_ids: Sequence[int],
    scores: Sequence[TokenLogprobs | None],
    offsets: list[int],
    vocabulary: Vocabulary,
    alternatives: int,
) -> dict[str, list[Any]]:
    return {
        "tokens": [vocabulary.token_name(token_id) for token_id in token_ids],
        "token_logprobs": [score and score.logprob for score in scores],
        "top_logprobs": [score and _top(score, vocabulary, alternatives) for score in scores],
        "text_offset": offsets,
    }


def _top(score: TokenLogprobs, vocabulary: Vocabulary, alternatives: int) -> dict[str, float]:
    """The likeliest, then the token itself. Of two that read alike, the likelier stays."""
    top: dict[str, float] = {}
    for token_id, logprob in (*score.top[:alternatives], (score.token_id, score.logprob)):
        top.setdefault(vocabulary.token_name(token_id), logprob)
    return top


def prompt_logprobs(
    prompt: PromptReport, vocabulary: Vocabulary, alternatives: int
) -> list[dict[str, Any] | None]:
    """For each prompt token, its own score and the likeliest tokens', by token id."""

    def by_id(score: TokenLogprobs) -> dict[str, Any]:
        ranked = [(*pair, rank) for rank, pair in enumerate(score.top[:alternatives], 1)]
        return {
            str(token_id): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": vocabulary.token_text(token_id),
            }
            for token_id, logprob, rank in ((score.token_id, score.logprob, score.rank), *ranked)
        }

    return [by_id(score) if score else None for score in prompt.logprobs or ()]
