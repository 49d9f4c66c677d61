# mypy: disable-error-code="untyped-decorator"
"""Attention to each token's own choice of groups.

One program takes a token and a KV head, and every batch runs the same compiled kernel, so
neighbours change no bit.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.attention import keys_per_tile, padded_head
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import strided
from headrace.engine.backends.cuda.staging import GroupTables
from headrace.engine.backends.layers import Attention


def attend_groups(
    queries: Tensor,  # [T, heads, head_dim], rotated
    groups: Tensor,  # [T, chosen]
    ratio: int,
    keys: Tensor,  # [blocks, block_size, kv_heads, head_dim]
    values: Tensor,  # the same, with the keys' strides
    tables: GroupTables,
    block_tables: Tensor,
    attention: Attention,
) -> Tensor:
    if attention.window or attention.sinks is not None or len(groups) != len(queries):
        raise ValueError("sparse attention takes a choice for each token, and no window or sinks")
    size, group = attention.head_dim, attention.heads // attention.kv_heads
    out = queries.new_empty(len(queries), attention.heads * size)
    for tiles in tables.tiles:
        launch(
            _sparse_kernel,
            (tiles.tokens, len(tiles.records), attention.kv_heads),
            out,
            queries,
            *strided(groups),
            keys,
            values,
            keys.stride(0),
            tiles.records,
            block_tables,
            attention.scale * math.log2(math.e),
            RATIO=ratio,
            CHOSEN=groups.shape[1],
            BLOCK_SIZE=keys.shape[1],
            SLOT_STRIDE=keys.stride(1),
            HEADS=attention.heads,
            GROUP=group,
            ROWS=padded_head(group),
            SIZE=size,
            PADDED=padded_head(size),
            KEYS=keys_per_tile(size, out.itemsize),
            num_stages=2,
            enable_fp_fusion=False,
        )
    return out


@triton.jit
def _sparse_kernel(
    out: tl.tensor,
    queries: tl.tensor,
    groups: tl.tensor,
    groups_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    records: tl.tensor,
    block_tables: tl.tensor,
    scale: tl.tensor,  # for exp2
    RATIO: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads of a KV head
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    offset, record, kv_head = tl.program_id(0), records + 7 * tl.program_id(1), tl.program_id(2)
    if offset >= tl.load(record + 1):  # see `Tiles.records`
        return
    token, position = (tl.load(record) + offset).to(tl.int64), tl.load(record + 2) + offset
    table, finished = block_tables + tl.load(record + 3), (position + 1) // RATIO
    chosen = tl.minimum(finished, CHOSEN)
    count = chosen * RATIO + (position + 1) % RATIO  # the unfinished group comes last
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    own = (token * HEADS + kv_head * GROUP + rows) * SIZE + dims
    real = (rows < GROUP) & (dims < SIZE)
    q = tl.load(queries + own, mask=real, other=0.0)

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mix = tl.zeros([ROWS, PADDED], tl.float32)
    for start in range(0, count, KEYS):
        # Spare places repeat a real one: what the token does not see may be NaN.
        places = tl.minimum(start + tl.arange(0, KEYS), count - 1)
        is_chosen = places // RATIO < chosen
        group = tl.load(groups + token * groups_stride + places // RATIO, mask=is_chosen, other=0)
        seen = tl.where(is_chosen, group.to(tl.int32), finished) * RATIO + places % RATIO
        seen = tl.minimum(tl.maximum(seen, 0), position)
        block = tl.load(table + seen // BLOCK_SIZE).to(tl.int64)
        slots = block * block_stride + seen % BLOCK_SIZE * SLOT_STRIDE
        at = slots[:, None] + kv_head * SIZE + dims
        k = tl.load(keys + at, mask=dims < SIZE, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(start + tl.arange(0, KEYS)[None, :] < count, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]).to(q.dtype), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights.to(tl.float32), 1)
        v = tl.load(values + at, mask=dims < SIZE, other=0.0).to(q.dtype)
        mix = tl.dot(weights, v, mix * fade[:, None], input_precision="ieee")
        peak = higher
    tl.store(out + own, (mix / total[:, None]).to(out.dtype.element_ty), mask=real)
