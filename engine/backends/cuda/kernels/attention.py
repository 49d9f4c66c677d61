# mypy: disable-error-code="untyped-decorator"
"""Paged attention for the cuBLAS path, with sinks and windows.

A program takes one tile of a sequence's tokens and some query heads of one KV head. It walks the
keys in tiles that start at fixed positions, and a key tile that a query cannot see leaves that
query's sums untouched, so the result does not depend on which queries share a tile. When there
are too few programs to fill the device, the key tiles are dealt out to several, then merged;
that does change the order of the sums.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rotary import Queries
from headrace.engine.backends.cuda.staging import Tiles
from headrace.engine.backends.layers import Attention

_MOST_SPLITS = 32
_KEYS_PER_SPLIT = 256  # a shorter share would not pay for the merge
_KEY_TILE_BYTES = 16 << 10  # keeps 16-bit kernels within the 99 KiB of shared memory on sm_86
_UNLIMITED = tl.constexpr(2**31 - 1)
_LOG2_E = tl.constexpr(math.log2(math.e))


def padded_head(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def keys_per_tile(size: int, itemsize: int) -> int:
    return max(16, min(64, _KEY_TILE_BYTES // (padded_head(size) * itemsize)))


def chunk_tokens(size: int, itemsize: int) -> int:
    """Of a chunk's tile, as many as one program has room for."""
    return 64 if padded_head(size) * itemsize <= 512 else 16


def paged_attention(
    queries: Queries,
    keys: Tensor,  # [blocks, block_size, kv_heads, head_dim]
    values: Tensor,
    out: Tensor,  # [T, heads * head_dim]
    tiles: Tiles,
    block_tables: Tensor,
    attention: Attention,
    wanted_programs: int,
) -> None:
    """Fill the rows of `out` that `tiles` covers. `wanted_programs` of 0 never splits the keys."""
    size, group = attention.head_dim, attention.heads // attention.kv_heads
    padded_size = padded_head(size)
    head_bytes = padded_size * keys.itemsize
    tokens = min(tiles.tokens, chunk_tokens(size, keys.itemsize))
    heads = _heads_per_program(tokens, group, head_bytes)
    parts = triton.cdiv(group, heads) * (tiles.tokens // tokens)
    grid = (attention.kv_heads * parts, len(tiles.records))
    useful_splits = min(_MOST_SPLITS, triton.cdiv(tiles.longest, _KEYS_PER_SPLIT))
    splits = max(1, min(useful_splits, wanted_programs // math.prod(grid)))
    rows = len(tiles.records) * tiles.tokens
    shares = rows * attention.heads * splits if splits > 1 else 1
    partials = torch.empty(shares, size, dtype=torch.float32, device=out.device)
    log_sums = partials.new_empty(shares)
    sizes = {"ALL_HEADS": attention.heads, "SIZE": size, "PADDED_SIZE": padded_size}
    launch(
        _attention_kernel,
        (*grid, splits),
        queries.rotated,
        queries.for_sinks,
        keys,
        values,
        keys.stride(0),
        out,
        partials,
        log_sums,
        tiles.records,
        block_tables,
        attention.sinks,
        tiles.looking_ahead(attention),
        attention.scale * _LOG2_E.value,
        attention.window or _UNLIMITED.value,
        GROUP=group,
        BLOCK_SIZE=keys.shape[1],
        TILE=tiles.tokens,
        TOKENS=tokens,
        HEADS=heads,
        KEYS=keys_per_tile(size, keys.itemsize),
        **sizes,
        num_warps=8 if tokens * heads * padded_size >= 128 * 128 else 4,
        num_stages=2,
    )
    if splits > 1:
        launch(
            _merge_kernel,
            (rows, attention.heads),
            partials,
            log_sums,
            out,
            tiles.records,
            tiles.tokens,
            splits,
            MOST_SPLITS=_MOST_SPLITS,
            **sizes,
        )


def _heads_per_program(tokens: int, group: int, head_bytes: int) -> int:
    """As many as evenly share a KV head and fit; tensor cores need 16 rows at the least."""
    most_rows = 128 if head_bytes <= 256 and tokens >= 64 else 64
    return 16 if tokens == 1 else math.gcd(group, most_rows // 64)


@triton.jit(do_not_specialize=["layer_window"])
def _attention_kernel(
    queries: tl.tensor,
    sink_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    records: tl.tensor,
    block_tables: tl.tensor,
    learned_sinks: tl.tensor,
    image_places: tl.tensor,
    scale: tl.tensor,  # for exp2
    layer_window: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,  # of the tile, in one program
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    tile, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    record = records + 7 * tile  # see `Tiles.records`
    first_token, count, first_position = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    table = block_tables + tl.load(record + 3)
    sinks, window, dropped = tl.load(record + 4), tl.load(record + 5), tl.load(record + 6)
    index, skipped = (
        tl.program_id(0) // (TILE // TOKENS),
        tl.program_id(0) % (TILE // TOKENS) * TOKENS,
    )
    if count <= skipped:
        return

    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head, part = index // PARTS, index % PARTS
    rows, dims = tl.arange(0, TOKENS * HEADS), tl.arange(0, PADDED_SIZE)[None, :]
    real = (skipped + rows // HEADS < count) & (part * HEADS + rows % HEADS < GROUP)
    # Spare rows repeat a real one, so they need no mask until the store.
    token = tl.minimum(skipped + rows // HEADS, count - 1)
    head = kv_head * GROUP + tl.minimum(part * HEADS + rows % HEADS, GROUP - 1)
    at = (((first_token + token).to(tl.int64) * ALL_HEADS + head) * SIZE)[:, None] + dims
    position = first_position + token

    row_max = tl.full([TOKENS * HEADS], float("-inf"), tl.float32)
    total = tl.zeros([TOKENS * HEADS], tl.float32)
    accumulator = tl.zeros([TOKENS * HEADS, PADDED_SIZE], tl.float32)
    if learned_sinks is not None:  # a score with no value, which only the first split counts
        row_max = tl.where(split == 0, tl.load(learned_sinks + head) * _LOG2_E, row_max)
        total += (split == 0).to(tl.float32)
    paged = (keys + kv_head * SIZE, values + kv_head * SIZE, block_stride, table)
    STRIDE: tl.constexpr = ALL_HEADS // GROUP * SIZE
    if sinks > 0:
        q = tl.load(sink_queries + at, mask=dims < SIZE, other=0.0)
        near = tl.minimum(position - sinks, window - 1) + sinks
        seen = (tl.maximum(near - layer_window + 1, 0), tl.minimum(position, sinks - 1))
        row_max, total, accumulator = _fold_keys(
            q, (row_max, total, accumulator), paged, seen, 0, scale, BLOCK_SIZE, KEYS, SIZE, STRIDE
        )
    q = tl.load(queries + at, mask=dims < SIZE, other=0.0)
    reach = tl.minimum(tl.where(window > 0, window, _UNLIMITED), layer_window)
    newest = position
    if image_places is not None:
        newest = position + tl.load(image_places + 3 * (first_token + token) + 2)
    seen = (tl.maximum(position - reach + 1, sinks + dropped), newest)
    row_max, total, accumulator = _fold_keys(
        q,
        (row_max, total, accumulator),
        paged,
        seen,
        dropped,
        scale,
        BLOCK_SIZE,
        KEYS,
        SIZE,
        STRIDE,
    )

    total = tl.where(total == 0, 1.0, total)  # a split may have been dealt no visible key
    accumulator /= total[:, None]
    keep = real[:, None] & (dims < SIZE)
    if splits == 1:
        tl.store(out + at, accumulator.to(out.dtype.element_ty), mask=keep)
    else:
        share = ((tile * TILE + token) * ALL_HEADS + head) * splits + split
        tl.store(partials + share[:, None] * SIZE + dims, accumulator, mask=keep)
        tl.store(log_sums + share, row_max + tl.log2(total), mask=real)


@triton.jit
def _fold_keys(
    q: tl.tensor,  # [rows, size]
    sums: tl.tuple,  # of the online softmax: row_max [rows], total [rows], accumulator [rows, size]
    paged: tl.tuple,  # this head's keys and values, their blocks' stride, and the block table
    seen: tl.tuple,  # [rows] each: the oldest and the newest position that a row sees
    dropped: tl.tensor,
    scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max, total, accumulator = sums
    keys, values, block_stride, table = paged
    oldest, newest = seen
    low, high = tl.min(oldest, 0), tl.max(newest, 0) + 1
    dims = tl.arange(0, q.shape[1])[None, :]
    for start in range((low // KEYS + tl.program_id(2)) * KEYS, high, tl.num_programs(2) * KEYS):
        positions = start + tl.arange(0, KEYS)
        # What no row sees is never loaded: it may be NaN, and a weight of 0 would not hide that.
        needed = (positions >= low) & (positions < high)
        stored = positions - dropped
        block = tl.load(table + stored // BLOCK_SIZE, mask=needed, other=0).to(tl.int64)
        at = (block * block_stride + stored % BLOCK_SIZE * STRIDE)[:, None] + dims
        present = needed[:, None] & (dims < SIZE)
        k = tl.load(keys + at, mask=present, other=0.0)
        v = tl.load(values + at, mask=present, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        visible = (positions[None, :] >= oldest[:, None]) & (positions[None, :] <= newest[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(row_max, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        weights, rescale = tl.exp2(scores - shift[:, None]), tl.exp2(row_max - shift)
        total = total * rescale + tl.sum(weights, 1)
        accumulator = tl.dot(
            weights.to(v.dtype), v, accumulator * rescale[:, None], input_precision="ieee"
        )
        row_max = higher
    return row_max, total, accumulator


@triton.jit(do_not_specialize=["tile_tokens", "splits"])
def _merge_kernel(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    tile_tokens: tl.tensor,
    splits: tl.tensor,
    MOST_SPLITS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    record, token = records + 7 * (row // tile_tokens), row % tile_tokens
    if token >= tl.load(record + 1):
        return
    each, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED_SIZE)
    shares = (row * ALL_HEADS + head) * splits + each
    logs = tl.load(log_sums + shares, mask=each < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    present = (each < splits)[:, None] & (dims < SIZE)[None, :]
    parts = tl.load(partials + shares[:, None] * SIZE + dims[None, :], mask=present, other=0.0)
    accumulator = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    at = ((tl.load(record) + token).to(tl.int64) * ALL_HEADS + head) * SIZE + dims
    tl.store(out + at, accumulator.to(out.dtype.element_ty), mask=dims < SIZE)
