"""Each row's sampling state, and the sampler's input for a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace.engine.backends.batch import Ints, pending_token
from headrace.engine.backends.sampling import (
    ROW_PARAMS,
    Adjustment,
    Mask,
    Penalties,
    SampleRow,
    SamplingBatch,
)
from headrace.engine.worker.step import Draw, NewRow, Step

_64_BITS = (1 << 64) - 1


class _History:
    """The tokens that a row's penalties count."""

    def __init__(self, tokens: Ints, start: int, window: int) -> None:
        self._tokens = tokens.copy()
        self._start = start  # the position of the first
        self._window = window

    def write(self, position: int, token_ids: Sequence[int]) -> None:
        first, end = position - self._start, position - self._start + len(token_ids)
        if end > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, end))
        if end > 0:
            self._tokens[max(first, 0) : end] = token_ids[max(-first, 0) :]

    def before(self, position: int) -> Ints:
        end = position - self._start
        return self._tokens[max(0, end - self._window) if self._window else 0 : end]


class SamplingRows:
    def __init__(self, rows: int) -> None:
        self._params = np.zeros(rows, ROW_PARAMS)
        self._seeds = [0] * rows
        self._streams = np.zeros(rows, np.uint64)  # of the seed and the row's choice
        self._adjusted: dict[int, NewRow] = {}  # the rows with a bias or penalties
        self._histories: dict[int, _History] = {}
        self._unresolved: list[tuple[_History, int, int]] = []  # with a position and a draw

    def add(self, new: NewRow) -> None:
        state = new.sampling
        self._params[new.row] = SampleRow(
            temperature=state.temperature,
            top_k=state.top_k,
            top_p=state.top_p,
            min_p=state.min_p,
            top_logprobs=state.top_logprobs,
            processed=state.processed,
        ).params()
        self._seeds[new.row] = _mix(state.seed & _64_BITS)
        self._streams[new.row] = _mix(self._seeds[new.row] ^ new.choice)
        if state.bias or state.penalties or state.min_tokens:
            self._adjusted[new.row] = new
        if new.history is not None:
            self._histories[new.row] = _History(new.history, new.history_start, new.window)

    def remove(self, row: int) -> None:
        self._adjusted.pop(row, None)
        self._histories.pop(row, None)

    def has_penalties(self, row: int) -> bool:
        return row in self._histories

    def record(self, step: Step) -> None:
        """Add the step's tokens to the histories."""
        if not self._histories:
            return
        decodes = step.decodes
        for row, position, token in zip(
            decodes.rows, decodes.positions, decodes.token_ids, strict=True
        ):
            if history := self._histories.get(row):
                history.write(position, [token])
                if token < 0:
                    self._unresolved.append((history, position, pending_token(token)))
        for span in step.spans:
            self.record_tokens(span.row, span.start, span.token_ids)

    def record_tokens(self, row: int, position: int, token_ids: Sequence[int]) -> None:
        if history := self._histories.get(row):
            history.write(position, token_ids)

    def resolve_pending(self, drawn: Sequence[int] | None) -> None:
        """The step before the latest has ended, with these tokens; None if it failed."""
        unresolved, self._unresolved = self._unresolved, []
        for history, position, draw in unresolved:
            history.write(position, [max(drawn[draw], 0) if drawn else 0])

    def batch(
        self, rows: list[int], positions: list[int], sources: list[int], draws: Mapping[int, Draw]
    ) -> SamplingBatch:
        """For tokens at `positions`. `draws` describes, by index, those that are not plain."""
        batch = SamplingBatch(self._params.take(rows))
        batch.params["source"] = sources
        if batch.params["temperature"].any():
            streams = self._streams.take(rows)
            for index, draw in draws.items():
                streams[index] = _mix(self._seeds[rows[index]] ^ draw.choice)
            # From the seed, choice and position alone, so that no other request can shift it.
            bits = _mix(streams ^ np.array(positions, np.uint64))
            batch.params["uniform"] = (bits >> 11) / (1 << 53)
        if self._adjusted:
            for index, row in enumerate(rows):
                if row in self._adjusted:
                    batch.adjustments[index] = self._adjustment(row, positions[index])
        for index, draw in draws.items():
            if draw.raw:
                _make_raw(batch, index)
            elif draw.mask is not None:
                _add_mask(batch, index, draw.mask)
        return batch

    def _adjustment(self, row: int, position: int) -> Adjustment:
        new = self._adjusted[row]
        state, generated, penalties = new.sampling, position - new.output_start, None
        if state.penalties:
            history = self._histories[row].before(position)
            output_start, owner = max(0, len(history) - generated), -1 if new.window else row
            penalties = Penalties(*state.penalties, history, output_start, owner)
        bias = state.early_bias if generated < state.min_tokens else state.bias
        return Adjustment(bias, penalties)


def _make_raw(batch: SamplingBatch, index: int) -> None:
    shaped = batch.row(index)
    batch.params[index] = SampleRow(shaped.source, top_logprobs=shaped.top_logprobs).params()
    batch.adjustments.pop(index, None)


def _add_mask(batch: SamplingBatch, index: int, mask: Mask) -> None:
    batch.adjustments[index] = batch.adjustments.get(index, Adjustment())._replace(mask=mask)


def _mix(x: Any) -> Any:
    """One round of SplitMix64, on an int or on an array of uint64."""
    x = (x + 0x9E3779B97F4A7C15) & _64_BITS
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _64_BITS
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _64_BITS
    return x ^ (x >> 31)
