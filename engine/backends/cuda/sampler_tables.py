"""Turns a `SamplingBatch` into the tables that the sampler's kernels read."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends.batch import Floats, Ints
from headrace.engine.backends.cuda.transfer import upload
from headrace.engine.backends.sampling import Adjustment, Penalties, SamplingBatch

# Rows are taken in groups, so that the adjusted logits and the counts take 256 MiB at most.
_GROUP_LOGITS = 1 << 25
_GROUP_ROWS = 256
_LOWEST_TEMPERATURE = 1e-30  # its inverse is still finite in float32

_NOTHING = np.empty(0, np.int32)
_NO_PENALTIES = Penalties(0.0, 0.0, 1.0, _NOTHING, 0)


@dataclass(frozen=True)
class AdjustmentTables:
    # [R, 8] the row's source; where in `lists` its bias ids, bias values, history, output and
    # mask start; where its mask ends; whether it has one
    records: Tensor
    factors: Tensor  # float32 [R, 3] repetition, frequency, presence
    lists: Tensor


@dataclass(frozen=True)
class RowGroup:
    first: int  # of the batch's rows
    records: (
        Tensor  # [R, 6] source, row of the shaped logits, top_k, top_logprobs, processed, target
    )
    factors: Tensor  # float32 [R, 4] inverse temperature, top_p, min_p as a margin, uniform
    adjustments: AdjustmentTables | None


def stage_rows(rows: SamplingBatch, logits: Tensor) -> list[RowGroup]:
    sources, vocab = logits.shape
    params = rows.params
    if ((params["source"] < 0) | (params["source"] >= sources) | (params["target"] >= vocab)).any():
        raise IndexError("a row names a source or a target that the logits do not hold")
    size = min(_GROUP_ROWS, _GROUP_LOGITS // vocab)
    return [
        _stage_group(rows, range(first, min(first + size, len(rows))), vocab, logits.device)
        for first in range(0, len(rows), size)
    ]


def _stage_group(rows: SamplingBatch, group: range, vocab: int, device: torch.device) -> RowGroup:
    params = rows.params[group.start : group.stop]
    adjusts = any(index in group for index in rows.adjustments)
    records = [
        params["source"],
        np.arange(len(group)) if adjusts else params["source"],
        np.where(params["top_k"] < vocab, params["top_k"], 0),
        *(params[name] for name in ("top_logprobs", "processed", "target")),
    ]
    arrays = [np.stack(records, axis=1, dtype=np.int32), _factors(params).view(np.int32)]
    if adjusts:
        adjustments = [rows.adjustments.get(index, Adjustment()) for index in group]
        arrays += _adjustment_arrays(params["source"].tolist(), adjustments)
    parts = upload(arrays, device).parts
    tables = AdjustmentTables(parts[2], parts[3].view(torch.float32), parts[4]) if adjusts else None
    return RowGroup(group.start, parts[0], parts[1].view(torch.float32), tables)


def _factors(params: NDArray[np.void]) -> Floats:
    temperature, min_p = params["temperature"], params["min_p"]
    inverse = np.where(temperature > 0, 1 / np.maximum(temperature, _LOWEST_TEMPERATURE), 0)
    margin = np.where(min_p > 0, temperature * np.log(np.where(min_p > 0, min_p, 1)), -np.inf)
    return np.stack([inverse, params["top_p"], margin, params["uniform"]], axis=1, dtype=np.float32)


def _adjustment_arrays(sources: list[int], adjustments: list[Adjustment]) -> list[Ints]:
    records, factors, lists, end = [], [], [], 0
    for source, (bias, penalties, mask) in zip(sources, adjustments, strict=True):
        penalties = penalties or _NO_PENALTIES
        history, output_start = penalties.history, penalties.output_start
        ids, values = bias or (_NOTHING, _NOTHING)
        words = _NOTHING if mask is None else mask.view(np.int32)
        bits = values.astype(np.float32).view(np.int32)
        record = [source]
        for part in (ids, bits, history[:output_start], history[output_start:], words):
            record.append(end)
            lists.append(part)
            end += len(part)
        records.append([*record, end, mask is not None])
        factors.append((penalties.repetition, penalties.frequency, penalties.presence))
    return [
        np.array(records, np.int32),
        np.array(factors, np.float32).view(np.int32),
        np.concatenate(lists, dtype=np.int32),
    ]
