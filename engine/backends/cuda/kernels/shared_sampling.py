# mypy: disable-error-code="untyped-decorator"
"""Draws and scores with each row shared among programs, so that one row can fill the device.

A row is cut into chunks, and a chunk into cells. One pass notes the highest logit of each. The
draw then reads one chunk, and each alternative one cell. No launch depends on what a row asks
for, or on the width of the table, so one graph serves every batch of its size.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.cuts import (
    CHUNK,
    load_by_chunk,
    load_chunk,
    raise_floors,
)
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.sampling import weigh
from headrace.engine.backends.cuda.sampler_tables import Cuts, RowGroup
from headrace.engine.backends.sampling import SamplerOutput

_CELL = tl.constexpr(64)
_CELLS = tl.constexpr(CHUNK.value // _CELL.value)  # of a chunk
_LOWEST, _HIGHEST = tl.constexpr(float("-inf")), tl.constexpr(float("inf"))
_TOKEN, _LOGPROB = tl.constexpr(SamplerOutput.TOKEN), tl.constexpr(SamplerOutput.LOGPROB)
_RANK, _TOP = tl.constexpr(SamplerOutput.RANK), tl.constexpr(SamplerOutput.TOP)


def sample_shared(logits: Tensor, shaped: Tensor, group: RowGroup, table: Tensor) -> None:
    """Fill the group's rows of `table`. `shaped` is `logits` itself if no row is adjusted."""
    rows, vocab = len(group.records), logits.shape[1]
    chunks, planes = triton.cdiv(vocab, CHUNK.value), 1 if shaped is logits else 2
    # The first plane is of the raw logits, and the last of the shaped ones.
    cells = logits.new_empty(planes, rows, chunks * _CELLS.value)
    peaks = logits.new_empty(planes, rows, chunks)
    sums, masses = logits.new_empty(rows, chunks), logits.new_empty(rows, chunks)
    floors = logits.new_empty(rows)
    both = (logits, shaped, group.records, peaks, floors, vocab)
    launch(_summarize_kernel, (chunks, rows, planes), *both, cells, sums)
    if group.cuts >= Cuts.TOP_K:
        raise_floors(shaped, peaks[-1], floors, group, by_mass=False)
    if group.cuts >= Cuts.TOP_P:
        raise_floors(shaped, peaks[-1], floors, group, by_mass=True)
    known = (*both, (planes - 1) * rows, group.factors)
    padded = triton.next_power_of_2(chunks)
    launch(_weigh_kernel, (chunks, rows), *known, masses, CHUNKS=padded)
    launch(_pick_kernel, (rows,), *known, cells, sums, masses, table, group.header, CHUNKS=padded)
    launch(_rank_kernel, (chunks, rows), *known, table, group.header, CHUNKS=padded)


@triton.jit
def _summarize_kernel(
    logits: tl.tensor,
    shaped: tl.tensor,
    records: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    vocab: tl.tensor,
    cells: tl.tensor,
    sums: tl.tensor,  # of exp(raw logit - the chunk's peak)
) -> None:
    chunk, row, plane = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    record = records + 6 * row  # see `RowGroup`
    if tl.load(record) < 0:
        return
    x, _ = load_chunk(_row(logits, shaped, record, vocab, plane != 0), chunk, vocab)
    x = tl.where(x == x, x, _HIGHEST)  # NaN fails a row, as +inf does
    at = (plane * tl.num_programs(1) + row) * tl.num_programs(0) + chunk
    best = tl.max(tl.reshape(x, [_CELLS, _CELL]), 1)
    tl.store(cells + at * _CELLS + tl.arange(0, _CELLS), best)
    peak = tl.max(best, 0)
    tl.store(peaks + at, peak)
    if plane == 0:
        tl.store(sums + at, tl.sum(tl.where(x > _LOWEST, tl.exp(x - peak), 0.0), 0))
        if chunk == 0:
            tl.store(floors + row, _LOWEST)


@triton.jit(do_not_specialize=["last_plane"])
def _weigh_kernel(
    logits: tl.tensor,
    shaped: tl.tensor,
    records: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    vocab: tl.tensor,
    last_plane: tl.tensor,  # the row of `peaks` at which it starts
    factors: tl.tensor,
    masses: tl.tensor,  # of what each chunk has left after the cuts
    CHUNKS: tl.constexpr,
) -> None:
    chunk, row, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    record = records + 6 * row
    if tl.load(record) < 0:
        return
    row_max, inverse_temperature, floor = _shape(
        peaks, floors, factors, row, last_plane, vocab, CHUNKS
    )
    needed = (tl.load(factors + 4 * row) > 0) | (tl.load(record + 4) != 0)
    mass = tl.zeros([], tl.float32)
    if needed & (tl.load(peaks + (last_plane + row) * chunks + chunk) >= floor):
        x, _ = load_chunk(shaped + tl.load(record + 1).to(tl.int64) * vocab, chunk, vocab)
        mass = tl.sum(weigh(x, row_max, inverse_temperature, floor), 0)
    tl.store(masses + row * chunks + chunk, mass)


@triton.jit(do_not_specialize=["last_plane"])
def _pick_kernel(
    logits: tl.tensor,
    shaped: tl.tensor,
    records: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    vocab: tl.tensor,
    last_plane: tl.tensor,
    factors: tl.tensor,
    cells: tl.tensor,
    sums: tl.tensor,
    masses: tl.tensor,
    table: tl.tensor,
    header: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    record = records + 6 * row
    if tl.load(record) < 0:
        return
    result, alternatives = _result(table, header, row)
    raw_peaks = load_by_chunk(peaks, row, vocab, _LOWEST, CHUNKS)
    raw_max = tl.max(raw_peaks, 0)
    row_max, inverse_temperature, floor = _shape(
        peaks, floors, factors, row, last_plane, vocab, CHUNKS
    )
    valid = tl.maximum(tl.abs(row_max), tl.abs(raw_max)) < _HIGHEST
    wanted, target = tl.where(valid, tl.load(record + 3), -1), tl.load(record + 5)
    raw = logits + tl.load(record).to(tl.int64) * vocab
    own = shaped + tl.load(record + 1).to(tl.int64) * vocab
    mass = load_by_chunk(masses, row, vocab, 0.0, CHUNKS)

    token = tl.where(valid, target, -1)
    if valid & (target < 0):
        if tl.load(factors + 4 * row) > 0:
            uniform = tl.load(factors + 4 * row + 3)
            token = _draw(own, vocab, mass, uniform, row_max, inverse_temperature, floor)
        else:
            each = tl.arange(0, CHUNKS)
            highest = load_by_chunk(peaks, last_plane + row, vocab, _LOWEST, CHUNKS) == row_max
            x, ids = load_chunk(own, tl.min(tl.where(highest, each, CHUNKS), 0), vocab)
            token = tl.min(tl.where(x == row_max, ids, vocab), 0)
    tl.store(result + _TOKEN, token.to(tl.float32))
    tl.store(result + _RANK, (wanted >= 0).to(tl.float32))  # `_rank_kernel` adds the better ones

    logprob, listed = tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    if wanted >= 0:
        raw_sums = load_by_chunk(sums, row, vocab, 0.0, CHUNKS) * tl.exp(raw_peaks - raw_max)
        raw_log_total, processed = tl.log(tl.sum(raw_sums, 0)), tl.load(record + 4) != 0
        reported = (
            tl.where(processed, row_max, raw_max),
            tl.where(processed, inverse_temperature, 1.0),
            tl.where(processed, floor, _LOWEST),
            tl.where(processed, tl.log(tl.sum(mass, 0)), raw_log_total),
        )
        source = _row(logits, shaped, record, vocab, processed)
        logprob = _logprob(tl.load(source + token), reported)
        in_row = tl.cdiv(vocab, CHUNK) * _CELLS
        every = tl.arange(0, CHUNKS * _CELLS)
        own_cells = cells + (tl.where(processed, last_plane, 0) + row) * in_row
        best = tl.load(own_cells + every, mask=every < in_row, other=_LOWEST)
        value, other = tl.full([], _HIGHEST, tl.float32), tl.full([], -1, tl.int32)
        for place in range(wanted):
            best, value, other = _next_best(source, vocab, best, value, other)
            if (value > _LOWEST) & (value >= reported[2]):
                at = result + _TOP + place
                tl.store(at, other.to(tl.float32))
                tl.store(at + alternatives, _logprob(value, reported))
                tl.store(at + 2 * alternatives, tl.load(raw + other) - raw_max - raw_log_total)
                listed += 1
    tl.store(result + _LOGPROB, logprob)
    for place in range(listed, alternatives):
        tl.store(result + _TOP + place, -1.0)
        tl.store(result + _TOP + alternatives + place, 0.0)
        tl.store(result + _TOP + 2 * alternatives + place, 0.0)


@triton.jit(do_not_specialize=["last_plane"])
def _rank_kernel(
    logits: tl.tensor,
    shaped: tl.tensor,
    records: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    vocab: tl.tensor,
    last_plane: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    header: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    chunk, row = tl.program_id(0), tl.program_id(1)
    record = records + 6 * row
    if (tl.load(record) < 0) | (tl.load(record + 3) < 0):
        return
    result = _result(table, header, row)[0]
    token, processed = tl.load(result + _TOKEN).to(tl.int32), tl.load(record + 4) != 0
    if token < 0:
        return
    source = _row(logits, shaped, record, vocab, processed)
    chosen = tl.load(source + token)
    plane_row = tl.where(processed, last_plane, 0) + row
    if tl.load(peaks + plane_row * tl.num_programs(0) + chunk) > chosen:
        floor = _shape(peaks, floors, factors, row, last_plane, vocab, CHUNKS)[2]
        x = load_chunk(source, chunk, vocab)[0]
        better = (x > chosen) & (x >= tl.where(processed, floor, _LOWEST))
        # Whole numbers, whose sum is the same in any order.
        tl.atomic_add(result + _RANK, tl.sum(better.to(tl.float32), 0), sem="relaxed")


@triton.jit
def _row(
    logits: tl.tensor, shaped: tl.tensor, record: tl.tensor, vocab: tl.tensor, is_shaped: tl.tensor
) -> tl.tensor:
    start = logits + tl.load(record).to(tl.int64) * vocab
    if is_shaped:
        start = shaped + tl.load(record + 1).to(tl.int64) * vocab
    return start


@triton.jit
def _result(table: tl.tensor, header: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the row's result goes, and how many alternatives it has room for."""
    first, alternatives = tl.load(header), tl.load(header + 1)
    return table + (first + row).to(tl.int64) * (3 * alternatives + _TOP), alternatives


@triton.jit
def _shape(
    peaks: tl.tensor,
    floors: tl.tensor,
    factors: tl.tensor,
    row: tl.tensor,
    last_plane: tl.tensor,
    vocab: tl.tensor,
    CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The shaped row's highest logit, its inverse temperature, and its floor after every cut."""
    row_max = tl.max(load_by_chunk(peaks, last_plane + row, vocab, _LOWEST, CHUNKS), 0)
    inverse_temperature, margin = tl.load(factors + 4 * row), tl.load(factors + 4 * row + 2)
    floor, drawn = tl.maximum(tl.load(floors + row), row_max + margin), inverse_temperature > 0
    return row_max, tl.where(drawn, inverse_temperature, 1.0), tl.where(drawn, floor, _LOWEST)


@triton.jit
def _draw(
    row: tl.tensor,
    vocab: tl.tensor,
    mass: tl.tensor,
    uniform: tl.tensor,
    row_max: tl.tensor,
    inverse_temperature: tl.tensor,
    floor: tl.tensor,
) -> tl.tensor:
    goal = uniform * tl.sum(mass, 0)
    each = tl.arange(0, mass.shape[0])
    chunk = _first_past(mass, each, goal)
    x, ids = load_chunk(row, chunk, vocab)
    left = goal - tl.sum(tl.where(each < chunk, mass, 0.0), 0)
    return _first_past(weigh(x, row_max, inverse_temperature, floor), ids, left)


@triton.jit
def _first_past(weights: tl.tensor, ids: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """Of those with any weight, the first whose running sum passes the goal, or else the last."""
    beyond = (tl.cumsum(weights, 0) > goal) & (weights > 0)
    last = tl.max(tl.where(weights > 0, ids, 0), 0)
    return tl.min(tl.where(beyond, ids, last), 0)


@triton.jit
def _next_best(
    row: tl.tensor, vocab: tl.tensor, best: tl.tensor, last: tl.tensor, last_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token after `last`, by value and then by id. `best` holds what each cell has left."""
    every, value = tl.arange(0, best.shape[0]), tl.max(best, 0)
    cell = tl.min(tl.where(best == value, every, best.shape[0]), 0)
    ids = cell * _CELL + tl.arange(0, _CELL)
    x = tl.load(row + ids, mask=ids < vocab, other=_LOWEST)
    token = tl.min(tl.where((x == value) & ((x < last) | (ids > last_id)), ids, vocab), 0)
    left = tl.max(tl.where((x < value) | ((x == value) & (ids > token)), x, _LOWEST), 0)
    return tl.where(every == cell, left, best), value, token


@triton.jit
def _logprob(logit: tl.tensor, distribution: tl.tuple) -> tl.tensor:
    row_max, inverse_temperature, floor, log_total = distribution
    return tl.where(logit >= floor, (logit - row_max) * inverse_temperature - log_total, _LOWEST)
