"""Runs the sampler's kernels: one launch after another, or in a graph together with the head."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.cuda.capture import CaptureError, Step, on_every_rank, recorder
from headrace.engine.backends.cuda.kernels.adjustment import adjust_logits
from headrace.engine.backends.cuda.kernels.sampling import sample_by_row
from headrace.engine.backends.cuda.kernels.shared_sampling import sample_shared
from headrace.engine.backends.cuda.penalty_counts import PenaltyCounts
from headrace.engine.backends.cuda.sampler_tables import Cuts, RowGroup, stage_rows
from headrace.engine.backends.sampling import SamplerOutput, SampleRow, SamplingBatch

logger = logging.getLogger("headrace")

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512)
_MOST_COLUMNS = SamplerOutput.TOP + 3 * 64  # of a graph's result; a wider one runs eagerly
_TABLE_CAPACITY = 1 << 22  # int32s: a mask for each of 512 rows, over the largest vocabularies


class Sampler:
    """For logits of one width."""

    def __init__(self, vocab: int, sequences: int, device: torch.device, *, shared: bool) -> None:
        self.shared = shared
        self.counts = PenaltyCounts(sequences, vocab, device)

    def __call__(
        self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None
    ) -> Tensor:
        table = logits.new_empty(len(rows), rows.columns, dtype=torch.float32)
        try:
            for group in stage_rows(rows, len(logits), self.counts):
                self.launch(logits, group, previous, table)
        except Exception:
            self.counts.forget()
            raise
        return table

    def launch(
        self, logits: Tensor, group: RowGroup, previous: Tensor | None, table: Tensor
    ) -> None:
        shaped = logits = logits.float().contiguous()
        if group.adjustments:
            shaped = adjust_logits(logits, group.adjustments, self.counts.table, previous)
        (sample_shared if self.shared else sample_by_row)(logits, shaped, group, table)


class GraphedDraw:
    """A `DrawTokens` that replays the head and the sampler from persistent buffers.

    Each padded number of rows has a graph for each of `Cuts`, with and without adjustments.
    """

    def __init__(
        self,
        head: Callable[[Tensor], Tensor],
        sampler_for: Callable[[int], Sampler],
        most_rows: int,
        warn: Callable[[str], None],
        unanimous: Callable[[bool], bool],
    ) -> None:
        self._head, self._sampler_for, self._warn = head, sampler_for, warn
        self._unanimous = unanimous
        self._sizes = _SIZES[: sum(size < most_rows for size in _SIZES) + 1]
        self._replays: dict[tuple[int, Cuts, bool], Step] | None = None

    @torch.inference_mode()
    def __call__(self, hidden: Tensor, rows: SamplingBatch, previous: Tensor | None) -> Tensor:
        if self._replays is None:  # only now are the widths known
            self._prepare(hidden)
        size = next((size for size in self._sizes if size >= max(len(hidden), len(rows))), 0)
        columns, drawn = rows.columns, 0 if previous is None else len(previous)
        if not (self._replays and size and columns <= _MOST_COLUMNS and drawn <= _SIZES[-1]):
            return self._sampler(self._head(hidden), rows, previous)
        try:
            (group,) = stage_rows(rows, len(hidden), self._sampler.counts, size)
            if len(group.packed.whole) <= len(self._tables):
                self._replay(hidden, group, previous)
            else:
                self._run(hidden, group, previous)
        except Exception:
            self._sampler.counts.forget()
            raise
        return self._result[: len(rows) * columns].view(len(rows), columns).clone()

    def _replay(self, hidden: Tensor, group: RowGroup, previous: Tensor | None) -> None:
        assert self._replays
        self._tables[: len(group.packed.whole)].copy_(group.packed.whole)
        self._hidden[: len(hidden)].copy_(hidden)
        if group.adjustments and previous is not None:
            self._previous[: len(previous)].copy_(previous[:, :1])
        self._replays[len(group.records), group.cuts, group.adjustments is not None]()

    def _run(self, hidden: Tensor, group: RowGroup, previous: Tensor | None) -> Tensor:
        self._sampler.launch(self._head(hidden), group, previous, self._result)
        return self._result

    def _prepare(self, hidden: Tensor) -> None:
        self._sampler = self._sampler_for(self._head(hidden[:1]).shape[1])
        self._replays = {}
        if not self._sampler.shared:  # the other's launches depend on the rows
            return
        self._hidden = hidden.new_zeros(self._sizes[-1], hidden.shape[1])
        self._tables = hidden.new_zeros(_TABLE_CAPACITY, dtype=torch.int32)
        self._previous = hidden.new_zeros(_SIZES[-1], 1, dtype=torch.float32)
        self._result = hidden.new_zeros(self._sizes[-1] * _MOST_COLUMNS, dtype=torch.float32)
        try:
            record = on_every_rank(recorder(hidden.device), self._unanimous)
            self._replays = {
                key: record(
                    partial(self._run, self._hidden[: key[0]], self._blank(*key), self._previous)
                )
                for key in product(reversed(self._sizes), Cuts, (True, False))
            }
        except CaptureError as error:
            logger.warning("The sampler's graphs could not be recorded", exc_info=error)
            self._warn(f"the head and the sampler run without graphs ({error})")

    def _blank(self, size: int, cuts: Cuts, adjusts: bool) -> RowGroup:
        """Fill the persistent tables with one harmless row, and padding."""
        row = SampleRow(mask=np.ones(1, np.uint32) if adjusts else None)
        (group,) = stage_rows(SamplingBatch.of([row]), size, self._sampler.counts, size)
        return RowGroup.reading(0, cuts, group.packed.moved_to(self._tables))
