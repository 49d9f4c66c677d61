"""Turns a `SamplingBatch` into the tables that the sampler's kernels read."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends.batch import Floats, Ints
from headrace.engine.backends.cuda.penalty_counts import PenaltyCounts
from headrace.engine.backends.cuda.transfer import Packed, pad, upload
from headrace.engine.backends.sampling import Adjustment, Penalties, SamplerOutput, SamplingBatch

# Rows are taken in groups, so that the adjusted logits and the counts take 256 MiB at most.
_GROUP_LOGITS = 1 << 25
_GROUP_ROWS = 256
_LOWEST_TEMPERATURE = 1e-30  # its inverse is still finite in float32

_NOTHING = np.empty(0, np.int32)
_NO_PENALTIES = Penalties(0.0, 0.0, 1.0, _NOTHING, 0)


class Cuts(IntEnum):
    """The searches that a group's rows need. Each includes those before it."""

    NONE = 0
    TOP_P = 1
    TOP_K = 2


@dataclass(frozen=True)
class AdjustmentTables:
    # [R, 11] the row's source; where in `lists` its bias ids, bias values, history, output, mask,
    # history to keep and output to keep start; where they end; whether it has a mask; its slot
    records: Tensor
    factors: Tensor  # float32 [R, 3] repetition, frequency, presence
    lists: Tensor


@dataclass(frozen=True)
class RowGroup:
    first: int  # of the batch's rows
    cuts: Cuts
    packed: Packed  # holds all the tables, the lists last
    header: Tensor  # `first`, and the alternatives that the result has room for
    # [R, 6] source (-1 for padding), shaped row, top_k, top_logprobs, processed, target
    records: Tensor
    factors: Tensor  # float32 [R, 4] inverse temperature, top_p, min_p as a margin, uniform
    adjustments: AdjustmentTables | None

    @classmethod
    def reading(cls, first: int, cuts: Cuts, packed: Packed) -> "RowGroup":
        header, records, factors, *more = packed.parts
        tables = AdjustmentTables(more[0], more[1].view(torch.float32), more[2]) if more else None
        return cls(first, cuts, packed, header, records, factors.view(torch.float32), tables)


def stage_rows(
    rows: SamplingBatch, sources: int, counts: PenaltyCounts, pad_to: int = 0
) -> Iterator[RowGroup]:
    """For logits of `sources` rows. Launch each group before the next; `pad_to` makes one."""
    params, vocab = rows.params, counts.table.shape[1]
    if ((params["source"] < 0) | (params["source"] >= sources) | (params["target"] >= vocab)).any():
        raise IndexError("a row names a source or a target that the logits do not hold")
    size = pad_to or min(_GROUP_ROWS, _GROUP_LOGITS // vocab)
    for first in range(0, len(rows), size):
        yield _stage_group(rows, range(first, min(first + size, len(rows))), counts, pad_to)


def _stage_group(rows: SamplingBatch, group: range, counts: PenaltyCounts, pad_to: int) -> RowGroup:
    params = rows.params[group.start : group.stop]
    adjusts = any(index in group for index in rows.adjustments)
    top_k = np.where(params["top_k"] < counts.table.shape[1], params["top_k"], 0)
    records = [
        params["source"],
        np.arange(len(group)) if adjusts else params["source"],
        top_k,
        *(params[name] for name in ("top_logprobs", "processed", "target")),
    ]
    arrays = [
        np.array([group.start, (rows.columns - SamplerOutput.TOP) // 3], np.int32),
        pad(np.stack(records, axis=1, dtype=np.int32), pad_to, -1),
        pad(_factors(params).view(np.int32), pad_to, 0),
    ]
    if adjusts:
        adjustments = [rows.adjustments.get(index, Adjustment()) for index in group]
        arrays += _adjustment_arrays(params["source"].tolist(), adjustments, counts, pad_to)
    drawn, cuts = params["temperature"] > 0, Cuts.NONE
    if top_k[drawn].any():
        cuts = Cuts.TOP_K
    elif (params["top_p"][drawn] < 1).any():
        cuts = Cuts.TOP_P
    return RowGroup.reading(group.start, cuts, upload(arrays, counts.table.device))


def _factors(params: NDArray[np.void]) -> Floats:
    temperature, min_p = params["temperature"], params["min_p"]
    inverse = np.where(temperature > 0, 1 / np.maximum(temperature, _LOWEST_TEMPERATURE), 0)
    margin = np.where(min_p > 0, temperature * np.log(np.where(min_p > 0, min_p, 1)), -np.inf)
    return np.stack([inverse, params["top_p"], margin, params["uniform"]], axis=1, dtype=np.float32)


def _adjustment_arrays(
    sources: list[int], adjustments: list[Adjustment], counts: PenaltyCounts, pad_to: int
) -> list[Ints]:
    records, factors, lists, end = [], [], [], 0
    taken: set[int] = set()
    for source, (bias, penalties, mask) in zip(sources, adjustments, strict=True):
        penalties = penalties or _NO_PENALTIES
        slot, kept, settled = counts.plan(penalties, taken)
        ids, values = bias or (_NOTHING, _NOTHING)
        words = _NOTHING if mask is None else mask.view(np.int32)
        bits = values.astype(np.float32).view(np.int32)
        latest = _prompt_and_output(penalties, settled, len(penalties.history))
        record = [source]
        for part in (ids, bits, *latest, words, *_prompt_and_output(penalties, kept, settled)):
            record.append(end)
            lists.append(part)
            end += len(part)
        records.append([*record, end, mask is not None, slot])
        factors.append((penalties.repetition, penalties.frequency, penalties.presence))
    return [
        pad(np.array(records, np.int32), pad_to, 0),
        pad(np.array(factors, np.float32).view(np.int32), pad_to, 0),
        np.concatenate(lists, dtype=np.int32),
    ]


def _prompt_and_output(penalties: Penalties, start: int, end: int) -> tuple[Ints, Ints]:
    middle = min(max(penalties.output_start, start), end)
    return penalties.history[start:middle], penalties.history[middle:end]
