# mypy: disable-error-code="untyped-decorator"
"""Cuts, draws and scores: one program a row. The fallback for `shared_sampling.py`.

Nothing is sorted. top_k and top_p each come down to one value to cut at, which is found exactly,
four bits to a pass over the row.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.sampler_tables import RowGroup
from headrace.engine.backends.sampling import SamplerOutput

_COLUMNS = tl.constexpr(4096)
_FIRST = tl.constexpr(2**63 - 1)  # above every sort_key
_LAST = tl.constexpr(-(2**63) + 1)
_TOKEN, _LOGPROB = tl.constexpr(SamplerOutput.TOKEN), tl.constexpr(SamplerOutput.LOGPROB)
_RANK, _TOP = tl.constexpr(SamplerOutput.RANK), tl.constexpr(SamplerOutput.TOP)


def sample_by_row(logits: Tensor, shaped: Tensor, group: RowGroup, table: Tensor) -> None:
    """Fill the group's rows of `table`. `shaped` is `logits` itself if no row is adjusted."""
    alternatives = (table.shape[1] - SamplerOutput.TOP) // 3
    own = table[group.first :][: len(group.records)].zero_()
    own[:, SamplerOutput.TOP : SamplerOutput.TOP + alternatives].fill_(-1)
    launch(
        _sample_kernel,
        (len(group.records),),
        logits,
        shaped,
        group.records,
        group.factors,
        table,
        group.first,
        alternatives,
        logits.shape[1],
        int(shaped is not logits),
        num_warps=16,
    )


@triton.jit(do_not_specialize=["first", "alternatives", "adjusts"])
def _sample_kernel(
    logits: tl.tensor,
    adjusted: tl.tensor,
    records: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    alternatives: tl.tensor,
    vocab: tl.tensor,
    adjusts: tl.tensor,
) -> None:
    record, own = records + 6 * tl.program_id(0), factors + 4 * tl.program_id(0)
    raw = logits + tl.load(record).to(tl.int64) * vocab
    shaped = adjusted + tl.load(record + 1).to(tl.int64) * vocab
    top_k, top_logprobs = tl.load(record + 2), tl.load(record + 3)
    processed, target = tl.load(record + 4), tl.load(record + 5)
    inverse_temperature, top_p = tl.load(own), tl.load(own + 1)
    margin, uniform = tl.load(own + 2), tl.load(own + 3)
    result = table + (first + tl.program_id(0)).to(tl.int64) * (3 * alternatives + _TOP)

    row_max, token = _unpack(_best(shaped, vocab, _FIRST))
    raw_max = row_max
    if adjusts != 0:
        raw_max, _ = _unpack(_best(raw, vocab, _FIRST))
    if tl.maximum(tl.abs(row_max), tl.abs(raw_max)) == float("inf"):
        tl.store(result + _TOKEN, -1.0)
        return

    floor = tl.full([], float("-inf"), tl.float32)
    if inverse_temperature > 0:
        if top_k > 0:
            floor = _cut(
                shaped, vocab, row_max, inverse_temperature, floor, top_k.to(tl.float32), False
            )
        if top_p < 1:
            goal = top_p * _mass(shaped, vocab, row_max, inverse_temperature, floor)
            floor = _cut(shaped, vocab, row_max, inverse_temperature, floor, goal, True)
        floor = tl.maximum(floor, row_max + margin)
        token = _draw(shaped, vocab, row_max, inverse_temperature, floor, uniform)
    token = tl.where(target >= 0, target, token)
    tl.store(result + _TOKEN, token.to(tl.float32))

    if top_logprobs >= 0:
        raw_log_total = tl.log(_mass(raw, vocab, raw_max, 1.0, float("-inf")))
        if processed != 0:
            inverse_temperature = tl.where(inverse_temperature > 0, inverse_temperature, 1.0)
            log_total = tl.log(_mass(shaped, vocab, row_max, inverse_temperature, floor))
        else:
            shaped, row_max, log_total = raw, raw_max, raw_log_total
            inverse_temperature, floor = (
                tl.full([], 1.0, tl.float32),
                tl.full([], float("-inf"), tl.float32),
            )
        reported, model = (
            (shaped, row_max, inverse_temperature, floor, log_total),
            (raw, raw_max, raw_log_total),
        )
        _report(result, alternatives, top_logprobs, token, vocab, reported, model)


@triton.jit
def _report(
    result: tl.tensor,
    alternatives: tl.tensor,
    wanted: tl.tensor,
    token: tl.tensor,
    vocab: tl.tensor,
    reported: tl.tuple,
    model: tl.tuple,
) -> None:
    """Store the token's logprob and rank, and the best `wanted` alternatives."""
    row, row_max, inverse_temperature, floor, log_total = reported
    raw, raw_max, raw_log_total = model
    chosen = tl.load(row + token)
    logprob = tl.where(
        chosen >= floor, (chosen - row_max) * inverse_temperature - log_total, float("-inf")
    )
    tl.store(result + _LOGPROB, logprob)
    better = tl.zeros([_COLUMNS], tl.int32)
    for start in range(0, vocab, _COLUMNS):
        x, _ = _load(row, start, vocab)
        better += ((x > chosen) & (x >= floor)).to(tl.int32)
    tl.store(result + _RANK, (tl.sum(better, 0) + 1).to(tl.float32))

    sort_key = tl.full([], _FIRST, tl.int64)
    for place in range(wanted):
        sort_key = _best(row, vocab, sort_key)
        value, other = _unpack(sort_key)
        if (value > float("-inf")) & (value >= floor):
            at = result + _TOP + place
            tl.store(at, other.to(tl.float32))
            tl.store(at + alternatives, (value - row_max) * inverse_temperature - log_total)
            tl.store(at + 2 * alternatives, tl.load(raw + other) - raw_max - raw_log_total)


@triton.jit
def _load(row: tl.tensor, start: tl.tensor, vocab: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    ids = start + tl.arange(0, _COLUMNS)
    return tl.load(row + ids, mask=ids < vocab, other=float("-inf")), ids


@triton.jit
def weigh(
    x: tl.tensor, row_max: tl.tensor, inverse_temperature: tl.tensor, floor: tl.tensor
) -> tl.tensor:
    return tl.where(x >= floor, tl.exp((x - row_max) * inverse_temperature), 0.0)


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the float does, with both zeros equal."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, key ^ 0x7FFFFFFF, key).to(tl.float32, bitcast=True)


@triton.jit
def _best(row: tl.tensor, vocab: tl.tensor, below: tl.tensor) -> tl.tensor:
    """The highest sort_key under `below`: an int64 that sorts by value, then by lower id."""
    best = tl.full([_COLUMNS], _LAST, tl.int64)
    for start in range(0, vocab, _COLUMNS):
        x, ids = _load(row, start, vocab)
        key = to_key(tl.where(x == x, x, float("inf")))  # NaN fails a row, as +inf does
        sort_key = (key.to(tl.int64) << 32) | (0x7FFFFFFF - ids).to(tl.int64)
        best = tl.where((sort_key < below) & (sort_key > best), sort_key, best)
    return tl.max(best, 0)


@triton.jit
def _unpack(sort_key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The value and the id; the value is NaN if no token was left."""
    return from_key((sort_key >> 32).to(tl.int32)), 0x7FFFFFFF - sort_key.to(tl.int32)


@triton.jit
def _mass(
    row: tl.tensor,
    vocab: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature: tl.tensor,
    floor: tl.tensor,
) -> tl.tensor:
    total = tl.zeros([_COLUMNS], tl.float32)
    for start in range(0, vocab, _COLUMNS):
        x, _ = _load(row, start, vocab)
        total += weigh(x, row_max, inverse_temperature, floor)
    return tl.sum(total, 0)


@triton.jit
def _cut(
    row: tl.tensor,
    vocab: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature: tl.tensor,
    floor: tl.tensor,
    goal: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The highest value such that the count, or the mass, of all at or above it reaches `goal`."""
    found = tl.full([], -(2**31), tl.int32)
    for digit in range(8):
        candidates = found ^ (tl.arange(0, 16) << (28 - 4 * digit))
        reached = tl.zeros([16], tl.float32)
        for start in range(0, vocab, _COLUMNS):
            x, _ = _load(row, start, vocab)
            weights = tl.full([_COLUMNS], 1.0, tl.float32)
            if BY_MASS:
                weights = weigh(x, row_max, inverse_temperature, floor)
            above = to_key(x)[None, :] >= candidates[:, None]
            reached += tl.sum(tl.where(above, weights[None, :], 0.0), 1)
        found = tl.max(tl.where((reached >= goal) & (reached > 0), candidates, found), 0)
    value = from_key(found)  # NaN if rounding put the goal out of reach
    return tl.where(value > floor, value, floor)


@triton.jit
def _draw(
    row: tl.tensor,
    vocab: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature: tl.tensor,
    floor: tl.tensor,
    uniform: tl.tensor,
) -> tl.tensor:
    """The first token whose cumulative mass passes the goal; never one that has no mass."""
    left = uniform * _mass(row, vocab, row_max, inverse_temperature, floor)
    passed, last = tl.full([], 2**31 - 1, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, vocab, _COLUMNS):
        x, ids = _load(row, start, vocab)
        weights = weigh(x, row_max, inverse_temperature, floor)
        beyond = (tl.cumsum(weights, 0) > left) & (weights > 0)
        passed = tl.minimum(passed, tl.min(tl.where(beyond, ids, 2**31 - 1), 0))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, ids, 0), 0))
        left -= tl.sum(weights, 0)
    return tl.minimum(passed, last)
