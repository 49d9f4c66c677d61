"""A step as a drafter sees it, before the target runs and after."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import DrawTokens
from headrace.engine.backends.batch import Batch, Floats, pending_token
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.models.drafters.base import Run
from headrace.engine.worker.hidden_states import HiddenStates
from headrace.engine.worker.images import ImageEmbeddings
from headrace.engine.worker.persistent_batch import PersistentBatch
from headrace.engine.worker.step import Decodes, Span, Step


class Drafts:
    """Is a drafter's `BeforeTarget`, and keeps what it draws.

    On a backend that overlaps, drafts stay on the device as pending tokens, which the next pass
    and then the target look up in `table`. Only penalties need them on the host.
    """

    def __init__(
        self,
        step: Step,
        batch: PersistentBatch,
        hidden: HiddenStates,
        draw: DrawTokens,
        previous: Tensor | None,
    ) -> None:
        self.table = previous  # the previous step's draws, and below them these drafts
        self._step, self._batch, self._draw = step, batch, draw
        self._hidden, self._backend = hidden, hidden.backend
        runs = (_known_part(span) for span in step.spans if span.drafts)
        newest = (Run(run.row, run.end - 1, run.token_ids[-1:], run.drafts) for run in runs)
        self.drafting: Sequence[Run] = sorted(newest, key=lambda run: -run.drafts)
        self._tokens: dict[int, list[int]] = {run.row: [] for run in self.drafting}
        penalized = any(map(batch.sampling.has_penalties, self._tokens))
        self._pending = bool(self._tokens) and self._backend.overlaps and not penalized

    def known(self) -> list[Run]:
        own = self._step.decodes
        decodes = zip(own.rows, own.positions, own.token_ids, strict=True)
        runs = [Run(row, position, [token]) for row, position, token in decodes]
        return runs + [_known_part(span) for span in self._step.spans]

    def pack(self, runs: Sequence[Run]) -> Batch:
        return self._batch.pack(Decodes(), [Span(*run[:3]) for run in runs])

    def stage(self, batch: Batch) -> StagedBatch:
        return self._backend.stage(batch, self.table)

    def previous_states(self, batch: Batch) -> Tensor:
        return self._hidden.previous_states(batch)

    def draw(self, hidden: Tensor, places: Sequence[tuple[int, int]]) -> list[int]:
        """Uses the target's own random numbers, which makes the two agree more often."""
        backend, sampling = self._backend, self._batch.sampling
        rows, positions = map(list, zip(*places, strict=True))
        draws = sampling.batch(rows, positions, list(range(len(rows))), {})
        draws.params["top_logprobs"] = -1
        drawn = self._draw(hidden.to(backend.activation_dtype).contiguous(), draws, None)
        if self._pending:
            earlier = [] if self.table is None else [self.table[:, :1]]
            self.table = table = torch.cat([*earlier, drawn[:, :1]])
            tokens = list(map(pending_token, range(len(table) - len(rows), len(table))))
        else:
            tokens = _tokens_of(backend.download([drawn])()[0])
        for (row, position), token in zip(places, tokens, strict=True):
            self._tokens[row].append(token)
            sampling.record_tokens(row, position, [token])
        return tokens

    def spans(self) -> list[Span]:
        """Returns the step's spans, with the drafts in place of their placeholders."""
        return [
            replace(span, token_ids=span.token_ids[: -span.drafts] + self._tokens[span.row])
            if span.drafts
            else span
            for span in self._step.spans
        ]

    def to_download(self) -> list[Tensor]:
        return [self.table] if self._pending and self.table is not None else []

    def by_row(self, downloaded: list[Floats]) -> dict[int, list[int]]:
        if not downloaded:
            return self._tokens
        drawn = _tokens_of(downloaded[0])
        return {row: [drawn[pending_token(t)] for t in own] for row, own in self._tokens.items()}


@dataclass
class Computed:
    """Is a drafter's `AfterTarget`."""

    batch: StagedBatch
    states: Tensor
    hidden: HiddenStates
    images: ImageEmbeddings | None
    spans: list[tuple[Span, slice]]  # each with its tokens' place in the batch

    def previous_states(self) -> Tensor:
        return self.hidden.previous_states(self.batch.host)

    def with_images(self, embeddings: Tensor) -> Tensor:
        if self.images:
            for span, tokens in self.spans:
                self.images.place(span, embeddings[tokens])
        return embeddings


def _known_part(span: Span) -> Run:
    known = span.token_ids[: len(span.token_ids) - span.drafts]
    return Run(span.row, span.start, known, span.drafts)


def _tokens_of(table: Floats) -> list[int]:
    """A failed draw becomes 0, as it does on the device."""
    tokens: list[int] = np.maximum(table[:, SamplerOutput.TOKEN], 0).astype(np.int32).tolist()
    return tokens
