"""A small model that guesses the target's next tokens, in a cache with the same block numbers."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from headrace.engine.backends.batch import SamplerOutput
from headrace.engine.models.base import Model
from headrace.engine.worker.step import Span, pack


class Drafter:
    """Sees every token that the target does, so shared and cached blocks are valid for both."""

    def __init__(self, model: Model, blocks: int, block_size: int) -> None:
        self._model = model
        self.cache = model.backend.allocate_cache(model.cache_shape, blocks, block_size)
        model.bind(self.cache)

    def fill(self, spans: list[Span]) -> None:
        """Replace the placeholders at the end of each span by guesses."""
        pairs = [(span, _known_part(span)) for span in spans]
        depth = 0
        while pairs:
            hidden, ends = self._forward([fed for _, fed in pairs])
            guessing = [i for i, (span, _) in enumerate(pairs) if span.drafts > depth]
            if not guessing:
                return
            spans = [pairs[i][0] for i in guessing]
            tokens = self._draw(hidden, [ends[i] - 1 for i in guessing], spans, depth)
            depth += 1
            pairs = []
            for span, token in zip(spans, tokens, strict=True):
                span.token_ids[depth] = token
                if (penalties := span.rows[depth].penalties) is not None:
                    penalties.history[-depth:] = span.token_ids[1 : depth + 1]
                if span.drafts > depth:
                    pairs.append((span, Span([token], span.start + depth, span.blocks)))

    def _forward(self, spans: list[Span]) -> tuple[Tensor, list[int]]:
        batch = pack(spans, self.cache.block_size)
        staged = self._model.backend.stage(batch)
        hidden = self._model.forward(self._model.embed(staged), staged).hidden
        return hidden, batch.starts[1:].tolist()

    def _draw(self, hidden: Tensor, last: list[int], spans: list[Span], depth: int) -> list[int]:
        """With the target's own random numbers, which makes the two agree more often."""
        backend = self._model.backend
        logits = self._model.logits(hidden[backend.upload(np.array(last, np.int32))])
        rows = [
            replace(span.rows[depth], source=i, top_logprobs=-1) for i, span in enumerate(spans)
        ]
        draws = SamplerOutput(backend.download([backend.sample(logits, rows)])()[0])
        return [max(draws.token(i), 0) for i in range(len(spans))]


def _known_part(span: Span) -> Span:
    """The last guess of a step is never fed, so the token before this span is fed again."""
    known = span.token_ids[: len(span.token_ids) - span.drafts]
    if span.preceding is None:
        return replace(span, token_ids=known)
    return replace(span, token_ids=[span.preceding, *known], start=span.start - 1)
