# mypy: disable-error-code="untyped-decorator"
"""Applies each row's bias, penalties and mask to a copy of its logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.sampler_tables import AdjustmentTables

_COLUMNS = 2048


def adjust_logits(
    logits: Tensor, tables: AdjustmentTables, kept: Tensor, previous: Tensor | None
) -> Tensor:
    """Float32 [rows, V]. `kept` is the table of `PenaltyCounts`, which this brings up to date."""
    rows, vocab = len(tables.records), logits.shape[1]
    adjusted = logits.new_zeros(rows, vocab)  # holds the bias at first
    counts = torch.zeros_like(adjusted, dtype=torch.int32)
    # Without `previous` no token is pending, and any float32 will do in its place.
    drawn, stride = (logits, 0) if previous is None else (previous, previous.stride(0))
    shared = (adjusted, counts, kept, tables.records, tables.lists, vocab)
    launch(_scatter_kernel, (rows,), *shared, drawn, stride, COLUMNS=_COLUMNS)
    grid = (rows, triton.cdiv(vocab, _COLUMNS))
    launch(_adjust_kernel, grid, *shared, logits, tables.factors, _COLUMNS)
    return adjusted


@triton.jit(do_not_specialize=["drawn_stride"])
def _scatter_kernel(
    biases: tl.tensor,
    counts: tl.tensor,  # bit 0: seen at all; the bits above: how often in the output
    kept: tl.tensor,  # likewise, by slot
    records: tl.tensor,
    lists: tl.tensor,
    vocab: tl.tensor,
    drawn: tl.tensor,
    drawn_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    record, row = records + 11 * tl.program_id(0), tl.program_id(0).to(tl.int64) * vocab
    bias_ids, bias_values = tl.load(record + 1), tl.load(record + 2)
    for start in range(bias_ids, bias_values, COLUMNS):
        at = start + tl.arange(0, COLUMNS)
        ids = tl.load(lists + at, mask=at < bias_values, other=-1)
        valid = (ids >= 0) & (ids < vocab)
        bits = tl.load(lists + at + (bias_values - bias_ids), mask=valid, other=0)
        tl.store(biases + row + ids, bits.to(tl.float32, bitcast=True), mask=valid)
    _count(counts + row, record + 3, lists, vocab, drawn, drawn_stride, COLUMNS)
    slot = tl.maximum(tl.load(record + 10), 0).to(tl.int64)  # without one, nothing is listed
    _count(kept + slot * vocab, record + 6, lists, vocab, drawn, drawn_stride, COLUMNS)


@triton.jit
def _count(
    counts: tl.tensor,
    bounds: tl.tensor,  # where in `lists` some tokens start, where the output does, and the end
    lists: tl.tensor,
    vocab: tl.tensor,
    drawn: tl.tensor,
    drawn_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    output, end = tl.load(bounds + 1), tl.load(bounds + 2)
    for start in range(tl.load(bounds), end, COLUMNS):
        at = start + tl.arange(0, COLUMNS)
        ids = tl.load(lists + at, mask=at < end, other=0)
        resolved = tl.load(drawn + (-1 - ids) * drawn_stride, mask=ids < 0, other=0.0)
        ids = tl.where(ids < 0, tl.maximum(resolved.to(tl.int32), 0), ids)
        valid = (at < end) & (ids < vocab)
        tl.atomic_or(counts + ids, 1, mask=valid, sem="relaxed")
        tl.atomic_add(counts + ids, 2, mask=valid & (at >= output), sem="relaxed")


@triton.jit
def _adjust_kernel(
    adjusted: tl.tensor,
    counts: tl.tensor,
    kept: tl.tensor,
    records: tl.tensor,
    lists: tl.tensor,
    vocab: tl.tensor,
    logits: tl.tensor,
    factors: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    record, own = records + 11 * tl.program_id(0), factors + 3 * tl.program_id(0)
    repetition, frequency, presence = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    ids = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, at = ids < vocab, tl.program_id(0).to(tl.int64) * vocab + ids
    x = tl.load(logits + tl.load(record).to(tl.int64) * vocab + ids, mask=inside, other=0.0)
    x += tl.load(adjusted + at, mask=inside, other=0.0)

    count, slot = tl.load(counts + at, mask=inside, other=0), tl.load(record + 10).to(tl.int64)
    earlier = tl.load(kept + slot * vocab + ids, mask=ids < tl.where(slot >= 0, vocab, 0), other=0)
    count = (count + (earlier & -2)) | (earlier & 1)
    x = tl.where(count > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
    x -= tl.where(count > 1, frequency * (count >> 1).to(tl.float32) + presence, 0.0)

    words = tl.load(record + 5) + ids // 32
    allowed = (tl.load(lists + words, mask=words < tl.load(record + 6), other=0) >> (ids % 32)) & 1
    x = tl.where((allowed == 0) & (tl.load(record + 9) != 0), float("-inf"), x)
    tl.store(adjusted + at, x, mask=inside)
