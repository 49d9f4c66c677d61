# mypy: disable-error-code="untyped-decorator"
"""Sparse attention's indexer: see `Indexer` for the rule.

One program makes a token's whole choice, and every batch runs the same compiled kernel, so
neighbours change no bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.attention import padded_head
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rotary import load_heads, store_cached, turn
from headrace.engine.backends.cuda.kernels.rows import strided
from headrace.engine.backends.cuda.staging import GroupTables
from headrace.engine.backends.layers import Indexer, Rope

_PROGRAMS = 256  # at most, since each needs room for the scores of the longest context
_KEY_BYTES = 32 << 10  # of the keys that are scored at once
_RUN = 1024  # scores that are compared at once


def with_turns(x: Tensor, rope: Rope, tables: GroupTables) -> Tensor:
    width, pairs = x.shape[1], len(rope.frequencies)
    out = x.new_empty(len(x), width + 2 * pairs, dtype=torch.float32)
    launch(
        _turns_kernel,
        (len(x),),
        out,
        *strided(x),
        tables.tokens,
        rope.frequencies.contiguous(),
        float(rope.scale),
        rope.axes,
        tables.image_places,
        WIDTH=width,
        PAIRS=pairs,
        PADDED=triton.next_power_of_2(max(width, 2 * pairs)),
    )
    return out


def store_index(
    key: Tensor,
    turns: Tensor,
    indexer: Indexer,
    keys: Tensor,  # [blocks, groups in a block, dim]
    tables: GroupTables,
) -> None:
    _check_fit(key, turns, 1, indexer)
    launch(
        _store_index_kernel,
        (len(key),),
        keys,
        keys.stride(0),
        *strided(key, turns),
        indexer.key_norm.weight.contiguous(),
        indexer.key_norm.eps,
        tables.tokens,
        **_sizes(indexer, turns, keys),
    )


def choose_groups(
    queries: Tensor,
    turns: Tensor,
    indexer: Indexer,
    keys: Tensor,  # as for `store_index`
    tables: GroupTables,
    block_tables: Tensor,
) -> Tensor:
    _check_fit(queries, turns, indexer.heads, indexer)
    out = queries.new_empty(len(queries), indexer.chosen, dtype=torch.float32)
    tile = _KEY_BYTES // (padded_head(indexer.dim) * queries.itemsize)
    for tiles in tables.tiles:
        places = len(tiles.records) * tiles.tokens
        most = triton.cdiv(tiles.longest, 16 * indexer.ratio) * 16
        scores = out.new_empty(min(places, _PROGRAMS), most, dtype=torch.int32)
        launch(
            _choose_kernel,
            (len(scores),),
            out,
            scores,
            most,
            keys,
            keys.stride(0),
            *strided(queries, turns),
            indexer.query_norm.weight.contiguous(),
            indexer.query_norm.eps,
            tiles.records,
            tiles.tokens,
            places,
            block_tables,
            **_sizes(indexer, turns, keys),
            HEADS=indexer.heads,
            PADDED_HEADS=padded_head(indexer.heads),
            CHOSEN=indexer.chosen,
            KEYS=min(max(tile, 16), 128),
            RUN=_RUN,
            num_stages=2,
            enable_fp_fusion=False,
        )
    return out


def _sizes(indexer: Indexer, turns: Tensor, keys: Tensor) -> dict[str, int]:
    return {
        "RATIO": indexer.ratio,
        "BLOCK_GROUPS": keys.shape[1],
        "SIZE": indexer.dim,
        "PADDED": padded_head(indexer.dim),
        "PAIRS": turns.shape[1] // 2,
    }


def _check_fit(x: Tensor, turns: Tensor, heads: int, indexer: Indexer) -> None:
    """The kernels trust these shapes, and a wrong one would read outside a tensor."""
    norms = (indexer.query_norm, indexer.key_norm)
    if (
        x.shape != (len(turns), heads * indexer.dim)
        or turns.shape[1] > indexer.dim
        or any(norm.weight.shape != (indexer.dim,) for norm in norms)
    ):
        raise ValueError(f"the indexer does not fit its norms, or its input {tuple(x.shape)}")


@triton.jit
def _turns_kernel(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    axes: tl.tensor,
    image_places: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    position = tl.load(tokens + 3 * token + 1)
    if axes is not None:  # a position for each dimension
        axis = tl.load(axes + dims % PAIRS)
        position = position + tl.load(image_places + 3 * token + axis - 1, mask=axis > 0, other=0)
    cos, sin = turn(position, frequencies, scale, dims, PAIRS)
    own = tl.load(x + token * stride + dims, mask=dims < WIDTH)
    row = out + token * (WIDTH + 2 * PAIRS) + dims
    tl.store(row, own.to(tl.float32), mask=dims < WIDTH)
    tl.store(row + WIDTH, tl.where(dims < PAIRS, cos, sin), mask=dims < 2 * PAIRS)


@triton.jit
def _store_index_kernel(
    keys: tl.tensor,
    block_stride: tl.tensor,
    new: tl.tensor,
    stride: tl.tensor,
    turns: tl.tensor,
    turn_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    slot, inside = tl.load(tokens + 3 * token), dims < SIZE
    if (slot >= 0) & (slot % RATIO == RATIO - 1):
        x, partners = load_heads(new + token * stride, inside, weight, eps, dims, SIZE, PAIRS)
        key, group = _rotate(x, partners, turns + token * turn_stride, dims, PAIRS), slot // RATIO
        at = (group // BLOCK_GROUPS).to(tl.int64) * block_stride + group % BLOCK_GROUPS * SIZE
        store_cached(keys + at + dims, key, inside)


@triton.jit(do_not_specialize=["tile_tokens", "places"])
def _choose_kernel(
    out: tl.tensor,
    all_scores: tl.tensor,  # [programs, most]; the bits of floats, which sort alike from 0 up
    most: tl.tensor,
    keys: tl.tensor,
    block_stride: tl.tensor,
    queries: tl.tensor,
    stride: tl.tensor,
    turns: tl.tensor,
    turn_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    records: tl.tensor,
    tile_tokens: tl.tensor,
    places: tl.tensor,  # for tokens, in all the tiles
    block_tables: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    CHOSEN: tl.constexpr,
    KEYS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    scores = all_scores + tl.program_id(0).to(tl.int64) * most
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    for place in range(tl.program_id(0), places, tl.num_programs(0)):
        record, offset = records + 7 * (place // tile_tokens), place % tile_tokens
        if offset < tl.load(record + 1):  # see `Tiles.records`
            token = (tl.load(record) + offset).to(tl.int64)
            finished = (tl.load(record + 2) + offset + 1) // RATIO
            if finished <= CHOSEN:
                for first in range(0, CHOSEN, RUN):
                    every = first + tl.arange(0, RUN)
                    number = tl.where(every < finished, every, -1).to(tl.float32)
                    tl.store(out + token * CHOSEN + every, number, mask=every < CHOSEN)
            else:
                own, real = queries + token * stride + heads * SIZE, (heads < HEADS) & (dims < SIZE)
                x, partners = load_heads(own, real, weight, eps, dims, SIZE, PAIRS)
                q = _rotate(x, partners, turns + token * turn_stride, dims, PAIRS)
                q, table = q.to(queries.dtype.element_ty), block_tables + tl.load(record + 3)
                for start in range(0, finished, KEYS):
                    groups = tl.minimum(start + tl.arange(0, KEYS), finished - 1)
                    block = tl.load(table + groups // BLOCK_GROUPS).to(tl.int64)
                    at = (block * block_stride + groups % BLOCK_GROUPS * SIZE)[:, None] + dims
                    k = tl.load(keys + at, mask=dims < SIZE, other=0.0).to(q.dtype)
                    dots = tl.dot(q, tl.trans(k), input_precision="ieee")
                    bits = tl.sum(tl.where(dots > 0, dots, 0.0), 0).to(tl.int32, bitcast=True)
                    to = start + tl.arange(0, KEYS)
                    tl.store(scores + to, bits, mask=to < finished)
                tl.debug_barrier()  # each warp reads what the others have written
                _write_best(scores, finished, out + token * CHOSEN, CHOSEN, RUN)
                tl.debug_barrier()


@triton.jit
def _rotate(
    x: tl.tensor, partners: tl.tensor, turns: tl.tensor, dims: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    rotated = dims < 2 * PAIRS
    cos = tl.load(turns + dims % PAIRS, mask=rotated, other=1.0).to(tl.float32)
    sin = tl.load(turns + PAIRS + dims % PAIRS, mask=rotated, other=0.0).to(tl.float32)
    return x * cos + partners * tl.where(dims < PAIRS, -sin, sin)


@triton.jit
def _write_best(
    scores: tl.tensor, count: tl.tensor, out: tl.tensor, CHOSEN: tl.constexpr, RUN: tl.constexpr
) -> None:
    """Finds the last chosen score four bits at a time, and then lists those that reach it."""
    digits, last, above = tl.arange(0, 16), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for step in range(8):
        shift = 28 - 4 * step
        found = tl.zeros([16], tl.int32)  # by their next digit, of those that match so far
        for start in range(0, count, RUN):
            at = start + tl.arange(0, RUN)
            digit = (tl.load(scores + at, mask=at < count, other=-1) >> shift) - (last >> shift)
            found += tl.sum((digit[None, :] == digits[:, None]).to(tl.int32), 1)
        higher = above + tl.sum(found, 0) - tl.cumsum(found, 0)
        next_digit = tl.sum((higher >= CHOSEN).to(tl.int32), 0)
        above = tl.sum(tl.where(digits == next_digit, higher, 0), 0)
        last += next_digit << shift

    ties, written = CHOSEN - above, tl.zeros([], tl.int32)  # the earliest so many are taken
    for start in range(0, count, RUN):
        at = start + tl.arange(0, RUN)
        bits = tl.load(scores + at, mask=at < count, other=-1)
        tied = (bits == last).to(tl.int32)
        taken = ((bits > last) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        tl.store(out + written + tl.cumsum(taken, 0) - 1, at.to(tl.float32), mask=taken > 0)
        ties -= tl.sum(tied, 0)
        written += tl.sum(taken, 0)
