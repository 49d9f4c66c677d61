"""What the runner remembers of each running sequence from step to step, in arrays by row."""

from collections.abc import Sequence

import numpy as np

from headrace.engine.backends.batch import Batch, Ints, build_batch
from headrace.engine.backends.block_tables import BlockTables
from headrace.engine.info import VisionInfo
from headrace.engine.worker.image_positions import ImagePositions
from headrace.engine.worker.sampling_rows import SamplingRows
from headrace.engine.worker.step import Decodes, Span, Step


class PersistentBatch:
    def __init__(
        self,
        tables: BlockTables,
        block_size: int,
        *,
        recurrent: bool = False,
        least_tokens: int = 0,
        vision: VisionInfo | None = None,
    ) -> None:
        rows = tables.array.shape[1]
        self.sampling = SamplingRows(rows)
        self._block_size = block_size
        self._least_width = -(-least_tokens // block_size)  # a model's own cache claims so many
        self._tables = tables
        self._windows = np.zeros((3, rows), np.int32)  # sinks, window, dropped
        self._states = np.zeros(rows, np.int32) if recurrent else None
        self._state_saves: dict[int, dict[int, int]] = {}  # of the latest step
        self._images = vision and ImagePositions(rows, vision)

    def update(self, step: Step) -> None:
        for row in step.removed:
            self.sampling.remove(row)
            if self._images:
                self._images.set_row(row, ())
        for new in step.added:
            self.sampling.add(new)
            self._tables.clear(new.row)
            self._windows[:, new.row] = new.sinks, new.window, 0
            if self._states is not None:
                self._states[new.row] = new.state
            if self._images:
                self._images.set_row(new.row, new.images)
        self._state_saves = step.state_saves
        for edit in step.table_edits:
            self._tables.write(edit.row, edit.first, edit.blocks)
            self._windows[2, edit.row] = edit.dropped

    def pack(self, decodes: Decodes, spans: Sequence[Span]) -> Batch:
        """The decodes' tokens come first."""
        rows, firsts, counts = np.array(
            [
                decodes.rows + [span.row for span in spans],
                decodes.positions + [span.start for span in spans],
                [1] * len(decodes.rows) + [len(span.token_ids) for span in spans],
            ],
            np.int32,
        )
        token_ids = decodes.token_ids[:]
        for span in spans:
            token_ids += span.token_ids
        windows = self._windows.take(rows, axis=1)
        width = (int((firsts + counts - windows[2]).max()) - 1) // self._block_size + 1
        tables, own = self._tables.select(rows, max(width, self._least_width))
        batch = build_batch(token_ids, firsts, counts, tables, windows, self._block_size, own)
        batch.kept_tables = None if own is None else self._tables

        batch.sampled = np.ones(len(token_ids), np.bool_)
        for span, first in zip(spans, batch.starts[len(decodes.rows) :].tolist(), strict=False):
            for part in span.prompt:
                batch.sampled[first + part.start - span.start :][: len(part)] = False
        if self._states is not None:
            batch.states, batch.saves = self._states[rows], self._saves(batch, rows.tolist())
        if self._images:
            self._images.apply(batch, rows)
        return batch

    def _saves(self, batch: Batch, rows: list[int]) -> Ints:
        saves = np.full(len(batch.token_ids), -1, np.int32)
        for index, row in enumerate(rows) if self._state_saves else ():
            for position, slot in self._state_saves.get(row, {}).items():
                own = slice(batch.starts[index], batch.starts[index + 1])
                saves[own][batch.positions[own] == position - 1] = slot
        return saves
