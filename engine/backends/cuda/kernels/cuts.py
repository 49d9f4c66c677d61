# mypy: disable-error-code="untyped-decorator"
"""Finds the value at which top_k or top_p cuts a row, with each chunk of it in its own program.

The value's 32 bits are settled four at a time. Each launch reads the last one's sums over all
chunks, settles a digit from them, and sums its own chunk for the 16 values of the next. Sums have
a fixed order and nothing is atomic, so a row's cut never depends on the other rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.sampling import from_key, to_key, weigh
from headrace.engine.backends.cuda.sampler_tables import RowGroup

CHUNK = tl.constexpr(2048)
_DIGITS = tl.constexpr(8)


def raise_floors(
    shaped: Tensor, peaks: Tensor, floors: Tensor, group: RowGroup, *, by_mass: bool
) -> None:
    """Raise `floors` [R] to each row's cut by top_p, or else by top_k. `peaks` is [R, chunks]."""
    rows, chunks = peaks.shape
    # Two of each, which the launches read and write by turns.
    reached = [peaks.new_empty(rows, chunks, 16) for _ in range(2)]
    states = [group.records.new_empty(rows, 2) for _ in range(2)]
    for digit in range(_DIGITS.value + 1):
        now = digit % 2
        launch(
            _cut_kernel,
            (chunks if digit < _DIGITS.value else 1, rows),
            shaped,
            peaks,
            floors,
            group.records,
            group.factors,
            reached[1 - now],
            reached[now],
            states[1 - now],
            states[now],
            digit,
            shaped.shape[1],
            BY_MASS=by_mass,
            CHUNKS=triton.next_power_of_2(chunks),
        )


@triton.jit
def load_chunk(row: tl.tensor, chunk: tl.tensor, vocab: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(row + ids, mask=ids < vocab, other=float("-inf")), ids


@triton.jit
def load_by_chunk(
    table: tl.tensor, row: tl.tensor, vocab: tl.tensor, other: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    """A row of a table [R, chunks]."""
    each, chunks = tl.arange(0, CHUNKS), tl.cdiv(vocab, CHUNK)
    return tl.load(table + row * chunks + each, mask=each < chunks, other=other)


@triton.jit(do_not_specialize=["digit"], do_not_specialize_on_alignment=["peaks"])
def _cut_kernel(
    shaped: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    records: tl.tensor,
    factors: tl.tensor,
    reached_before: tl.tensor,
    reached_after: tl.tensor,
    state_before: tl.tensor,  # [R, 2] the digits found so far, and the bits of the goal
    state_after: tl.tensor,
    digit: tl.tensor,
    vocab: tl.tensor,
    BY_MASS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """The highest value such that the count, or the mass, of all at or above it reaches a goal."""
    chunk, row, chunks = tl.program_id(0), tl.program_id(1), tl.cdiv(vocab, CHUNK)
    record, own = records + 6 * row, factors + 4 * row  # see `RowGroup`
    inverse_temperature, top_k, top_p = tl.load(own), tl.load(record + 2), tl.load(own + 1)
    cuts = top_p < 1 if BY_MASS else top_k > 0
    if (tl.load(record) < 0) | (inverse_temperature == 0) | (cuts == 0):
        return

    sixteen, floor = tl.arange(0, 16), tl.load(floors + row)
    found, goal = tl.full([], -(2**31), tl.int32), top_k.to(tl.float32)
    if digit > 0:
        each = tl.arange(0, CHUNKS)[:, None]
        sums = reached_before + (row * chunks + each) * 16 + sixteen[None, :]
        reached = tl.sum(tl.load(sums, mask=each < chunks, other=0.0), 0)
        found = tl.load(state_before + 2 * row)
        if BY_MASS:  # the first launch's lowest candidate admits the whole row
            kept = tl.load(state_before + 2 * row + 1).to(tl.float32, bitcast=True)
            goal = tl.where(digit == 1, top_p * tl.max(reached, 0), kept)
        enough = (reached >= goal) & (reached > 0)
        found = tl.max(tl.where(enough, found ^ (sixteen << (32 - 4 * digit)), found), 0)
    if digit == _DIGITS:
        value = from_key(found)  # NaN if rounding put the goal out of reach
        tl.store(floors + row, tl.where(value > floor, value, floor))
        return
    if chunk == 0:
        tl.store(state_after + 2 * row, found)
        tl.store(state_after + 2 * row + 1, goal.to(tl.int32, bitcast=True))

    above = tl.zeros([16], tl.float32)
    # After a few digits, most chunks hold nothing that is high enough to count.
    if to_key(tl.load(peaks + row * chunks + chunk)) >= tl.maximum(found, to_key(floor)):
        x, _ = load_chunk(shaped + tl.load(record + 1).to(tl.int64) * vocab, chunk, vocab)
        weights = tl.full([CHUNK], 1.0, tl.float32)
        if BY_MASS:
            row_max = tl.max(load_by_chunk(peaks, row, vocab, float("-inf"), CHUNKS), 0)
            weights = weigh(x, row_max, inverse_temperature, floor)
        # Each thread sums for itself first, so that there is one exchange between threads.
        candidates = (found ^ (sixteen << (28 - 4 * digit)))[:, None, None]
        admitted = tl.reshape(to_key(x), [1, 4, CHUNK // 4]) >= candidates
        by_thread = tl.sum(tl.where(admitted, tl.reshape(weights, [1, 4, CHUNK // 4]), 0.0), 1)
        above = tl.sum(by_thread, 1)
    tl.store(reached_after + (row * chunks + chunk) * 16 + sixteen, above)
