"""A small model that guesses the target's next tokens, with its cache in the target's blocks."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.models.base import Model
from headrace.engine.worker.caches import state_bytes
from headrace.engine.worker.persistent_batch import PersistentBatch
from headrace.engine.worker.step import Decodes, Span, Step


class Drafter:
    """Sees every token that the target does, so shared and cached blocks are valid for both."""

    def __init__(self, model: Model, batch: PersistentBatch) -> None:
        self._model = model
        self._batch = batch
        self._is_recurrent = state_bytes([model]) > 0
        self._unfed: dict[int, tuple[int, int]] = {}  # by row: its last guess's position and id

    def guess(self, step: Step, previous: Tensor | None) -> dict[int, list[int]]:
        """By row, the tokens to put in place of each span's drafts."""
        decodes = step.decodes
        known = [
            Span(row, position, [token])
            for row, position, token in zip(
                decodes.rows, decodes.positions, decodes.token_ids, strict=True
            )
        ]
        known += [
            replace(span, token_ids=span.token_ids[: len(span.token_ids) - span.drafts])
            for span in step.spans
        ]
        fed = [self._with_unfed_guess(span) for span in known]
        guesses: dict[int, list[int]] = {span.row: [] for span in step.spans if span.drafts}
        while fed:
            hidden, ends = self._forward(fed, previous)
            guessing = [(s, end) for s, end in zip(fed, ends, strict=True) if s.drafts]
            fed = []
            for (span, _), token in zip(guessing, self._draw(hidden, guessing), strict=True):
                position = span.start + len(span.token_ids)
                guesses[span.row].append(token)
                self._batch.sampling.record_tokens(span.row, position, [token])
                # A recurrent state must pass the last guess in this step, while it can be undone.
                if span.drafts > 1 or self._is_recurrent:
                    fed.append(Span(span.row, position, [token], drafts=span.drafts - 1))
                else:
                    self._unfed[span.row] = position, token
        return guesses

    def remove(self, row: int) -> None:
        self._unfed.pop(row, None)

    def _with_unfed_guess(self, span: Span) -> Span:
        """A step's last guess is never fed. If it was accepted, the next step makes up for it."""
        position, token = self._unfed.pop(span.row, (span.start, 0))
        if position + 1 != span.start:
            return span
        return replace(span, start=position, token_ids=[token, *span.token_ids])

    def _forward(self, spans: list[Span], previous: Tensor | None) -> tuple[Tensor, list[int]]:
        batch = self._batch.pack(Decodes(), spans)
        staged = self._model.backend.stage(batch, previous)
        return self._model.forward(self._model.embed(staged), staged), batch.starts[1:].tolist()

    def _draw(self, hidden: Tensor, guessing: list[tuple[Span, int]]) -> list[int]:
        """With the target's own random numbers, which makes the two agree more often."""
        if not guessing:
            return []
        backend = self._model.backend
        last = np.array([end - 1 for _, end in guessing], np.int32)
        rows = self._batch.sampling.batch(
            [span.row for span, _ in guessing],
            [span.start + len(span.token_ids) for span, _ in guessing],
            list(range(len(guessing))),
            {},
        )
        rows.params["top_logprobs"] = -1
        table = backend.sample(self._model.logits(hidden[backend.upload(last)]), rows)
        return [max(token, 0) for token in SamplerOutput(backend.download([table])()[0]).tokens]
