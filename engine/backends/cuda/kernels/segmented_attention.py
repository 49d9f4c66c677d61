# mypy: disable-error-code="untyped-decorator"
"""Paged attention whose bits do not depend on the batch, though long contexts are shared out.

Keys come in tiles, and tiles in segments, both at fixed positions. Each segment's softmax starts
afresh, and segments are folded together in order: by the program that walks them all, or by a
second kernel. Keys that a query cannot see leave its sums exactly as they were.

The key tile and the segment are part of the answer, and must never be tuned. Rows, warps and
stages are free, as long as each multiply-add is written out and no sum is left to `tl.sum`,
whose order follows the layout of the warps.

Latent attention is the case of one KV head, whose keys are the rotated part and whose values are
the latents. A second part of each query then scores the values, which are loaded only once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda import splits
from headrace.engine.backends.cuda.kernels.attention import keys_per_tile, padded_head
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.relative_bias import RelativeScores
from headrace.engine.backends.cuda.kernels.rotary import Queries
from headrace.engine.backends.cuda.staging import Tiles
from headrace.engine.backends.cuda.tiles import AttentionTile
from headrace.engine.backends.layers import Attention

SEGMENT = tl.constexpr(splits.SEGMENT)
_UNLIMITED = tl.constexpr(2**31 - 1)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN
_LOG2_E = tl.constexpr(math.log2(math.e))


def segmented_attention(
    queries: Queries,
    keys: Tensor,  # [blocks, block_size, kv_heads, head_dim]
    values: Tensor,  # the same with a size of their own, and with the keys' strides
    out: Tensor,  # [T, heads * the values' size]
    tiles: Tiles,
    block_tables: Tensor,
    attention: Attention,
    tile: AttentionTile,
    split: bool = False,  # as `tiles.programs` says; only for tiles of one token
    relative: RelativeScores | None = None,
) -> None:
    """Fill the rows of `out` that `tiles` covers."""
    size, group = values.shape[3], attention.heads // attention.kv_heads
    parts, records = triton.cdiv(tiles.tokens * group, tile.rows), len(tiles.records)
    # A query's shares: one for the sinks, and one for each segment that its window touches.
    most = triton.cdiv(tiles.longest, SEGMENT.value) + 2
    shares, programs = None, tiles.programs if split else None
    if programs is not None:
        count = min(records, splits.MOST_SPLIT) * attention.heads * most
        shares = tuple(out.new_empty(count, width, dtype=torch.float32) for width in (2, size))
    shared = (
        *(shares or (None, None)),
        tiles.records,
        programs,
        relative.sinks if relative else attention.sinks,
    )
    shared_sizes = (attention.window or _UNLIMITED.value, most)
    constants = {"HEADS": attention.heads, "SIZE": size, "PADDED_SIZE": padded_head(size)}
    constants["SINK_STRIDE"] = attention.heads if relative else 0  # from one token's to the next's
    launch(
        _segments_kernel,
        (attention.kv_heads * parts, records if programs is None else len(programs)),
        out,
        *shared,
        *shared_sizes,
        *queries,
        0 if queries.latent is None else queries.latent.stride(0),
        keys,
        values,
        keys.stride(0),
        block_tables,
        tiles.looking_ahead(attention),
        relative.bias if relative else None,
        attention.scale * _LOG2_E.value,
        GROUP=group,
        BLOCK_SIZE=keys.shape[1],
        SLOT_STRIDE=keys.stride(1),
        KEY_SIZE=attention.head_dim,
        PADDED_KEY=padded_head(attention.head_dim),
        ROWS=tile.rows,
        KEYS=keys_per_tile(size, out.itemsize),
        EXTENT=relative.bias.shape[2] if relative else 0,
        **constants,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,  # or it spills to leave room for programs that shared memory has none for
        enable_fp_fusion=False,
    )
    if shares and tiles.longest > SEGMENT.value:
        grid = (attention.heads, min(records, splits.MOST_SPLIT))
        launch(
            _fold_kernel,
            grid,
            out,
            *shared,
            *shared_sizes,
            **constants,
            num_warps=1,
            enable_fp_fusion=False,
        )


@triton.jit(do_not_specialize=["layer_window", "most"])
def _segments_kernel(
    out: tl.tensor,
    share_sums: tl.tensor,  # [shares, 2] peak and total
    share_mixes: tl.tensor,  # [shares, size]
    records: tl.tensor,
    programs: tl.tensor,  # None: each tile has one, which walks every segment
    learned_sinks: tl.tensor,
    layer_window: tl.tensor,
    most: tl.tensor,
    queries: tl.tensor,
    sink_queries: tl.tensor,
    latent_queries: tl.tensor,
    latent_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    block_tables: tl.tensor,
    image_places: tl.tensor,
    relative_bias: tl.tensor,
    scale: tl.tensor,  # for exp2
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EXTENT: tl.constexpr,  # of the relative bias
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,  # of a value
    PADDED_SIZE: tl.constexpr,
    SINK_STRIDE: tl.constexpr,
) -> None:
    """A program takes `ROWS` of the tile's pairs of a token and a query head of one KV head."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    kv_head, first_row = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    tile, split, sharing = _own_work(programs)
    record = records + 7 * tile  # see `Tiles.records`
    last_row = tl.minimum(tl.load(record + 1) * GROUP, first_row + ROWS) - 1
    if (last_row < first_row) | (sharing == 0):
        return
    first_token, first_position = tl.load(record), tl.load(record + 2)
    sinks, window, dropped = tl.load(record + 4), tl.load(record + 5), tl.load(record + 6)
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)[None, :]
    real = rows <= last_row
    rows = tl.minimum(rows, last_row)  # spare rows repeat a real one, and need no mask until stored
    head, position = kv_head * GROUP + rows % GROUP, first_position + rows // GROUP
    token, key_dims = (first_token + rows // GROUP).to(tl.int64), tl.arange(0, PADDED_KEY)[None, :]
    query_at = ((token * HEADS + head) * KEY_SIZE)[:, None] + key_dims
    latent_q = None
    if latent_queries is not None:
        latent_at = (token * latent_stride + head * SIZE)[:, None] + dims
        latent_q = tl.load(latent_queries + latent_at, mask=dims < SIZE, other=0.0)
    table = block_tables + tl.load(record + 3)
    paged = (keys + kv_head * KEY_SIZE, values + kv_head * SIZE, block_stride, table)
    SHAPE: tl.constexpr = (BLOCK_SIZE, SLOT_STRIDE, KEYS, KEY_SIZE, SIZE, EXTENT)
    shares = (tile * HEADS + head).to(tl.int64) * most
    sums = _opening(learned_sinks, token * SINK_STRIDE + head, PADDED_SIZE)
    bias = None
    if relative_bias is not None:
        bias = relative_bias + (token * HEADS + head) * EXTENT

    if (sinks > 0) & (split == 0):
        q = tl.load(sink_queries + query_at, mask=key_dims < KEY_SIZE, other=0.0)
        near = tl.minimum(position - sinks, window - 1) + sinks
        seen = (tl.maximum(near - layer_window + 1, 0), tl.minimum(position, sinks - 1))
        span, own = (tl.min(seen[0], 0), tl.max(seen[1], 0) + 1), _opening(None, head, PADDED_SIZE)
        if span[0] < span[1]:
            own = _walk(q, latent_q, bias, near, own, paged, seen, span, 0, scale, True, SHAPE)
        sums = _hand_in(sums, own, share_sums, share_mixes, shares, sharing, real, SIZE)

    q = tl.load(queries + query_at, mask=key_dims < KEY_SIZE, other=0.0)
    seen = (_oldest(record, position, layer_window), position)
    earliest, end = first_position + first_row // GROUP, first_position + last_row // GROUP + 1
    begin, latest_begin = (
        _oldest(record, earliest, layer_window),
        _oldest(record, end - 1, layer_window),
    )
    if image_places is not None:  # what follows goes by the newest keys that the rows see
        seen = (seen[0], position + tl.load(image_places + 3 * token + 2))
        earliest, end = tl.min(seen[1], 0), tl.max(seen[1], 0) + 1
    # A chunk that lies within the sinks has no other keys.
    segments_end = tl.where(begin < end, tl.cdiv(end, SEGMENT), 0)
    for segment in range(begin // SEGMENT + split, segments_end, sharing):
        low, high = tl.maximum(segment * SEGMENT, begin), tl.minimum((segment + 1) * SEGMENT, end)
        own = _opening(None, head, PADDED_SIZE)
        if ROWS > 16:  # a decode is bound by memory, and does better with one loop
            open_to_all = tl.maximum(low, tl.minimum(high, (earliest + 1) // KEYS * KEYS))
            whole = (
                low,
                tl.where(latest_begin <= segment * SEGMENT, open_to_all, segment * SEGMENT),
            )
            if whole[0] < whole[1]:
                own = _walk(
                    q,
                    latent_q,
                    bias,
                    position,
                    own,
                    paged,
                    seen,
                    whole,
                    dropped,
                    scale,
                    False,
                    SHAPE,
                )
                low = whole[1]
        if low < high:
            own = _walk(
                q,
                latent_q,
                bias,
                position,
                own,
                paged,
                seen,
                (low, high),
                dropped,
                scale,
                True,
                SHAPE,
            )
        share = shares + 1 + segment - begin // SEGMENT
        sums = _hand_in(sums, own, share_sums, share_mixes, share, sharing, real, SIZE)

    if sharing == 1:
        _store_rows(out, _finish(sums), record, GROUP, HEADS, SIZE)


@triton.jit(do_not_specialize=["layer_window", "most"])
def _fold_kernel(
    out: tl.tensor,
    share_sums: tl.tensor,
    share_mixes: tl.tensor,
    records: tl.tensor,
    programs: tl.tensor,
    learned_sinks: tl.tensor,
    layer_window: tl.tensor,
    most: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SINK_STRIDE: tl.constexpr,
) -> None:
    record = records + 7 * tl.program_id(1)
    # Past the real decodes come the further programs of the first, whose number is not 0.
    program = programs + 3 * tl.program_id(1)
    if (tl.load(program + 2) <= 1) | (tl.load(program + 1) > 0):
        return
    head, dims = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, PADDED_SIZE)[None, :]
    position = tl.load(record + 2)
    begin = _oldest(record, position, layer_window)
    segments = tl.where(begin <= position, position // SEGMENT - begin // SEGMENT + 1, 0)
    sums = _opening(learned_sinks, tl.load(record) * SINK_STRIDE + head, PADDED_SIZE)
    for place in tl.range(
        tl.where(tl.load(record + 4) > 0, 0, 1), segments + 1, loop_unroll_factor=8
    ):
        share = (tl.program_id(1) * HEADS + head).to(tl.int64) * most + place
        mix = tl.load(share_mixes + share[:, None] * SIZE + dims, mask=dims < SIZE, other=0.0)
        sums = _fold(
            sums, (tl.load(share_sums + 2 * share), tl.load(share_sums + 2 * share + 1), mix)
        )
    at = ((tl.load(record).to(tl.int64) * HEADS + head) * SIZE)[:, None] + dims
    tl.store(out + at, _finish(sums).to(out.dtype.element_ty), mask=dims < SIZE)


@triton.jit
def _own_work(programs: tl.tensor) -> tl.tuple:
    """This program's tile, its number among those that share the tile, and their count."""
    tile, split, sharing = tl.program_id(1), 0, 1
    if programs is not None:
        own = programs + 3 * tile
        tile, split, sharing = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    return tile, split, sharing


@triton.jit
def _store_rows(
    out: tl.tensor,
    values: tl.tensor,
    record: tl.tensor,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Reads the record anew, or the addresses would wait in registers that the keys need."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    ROWS: tl.constexpr = values.shape[0]
    first_token, count = tl.load(record, volatile=True), tl.load(record + 1, volatile=True)
    # Adding 0 in a way that the compiler cannot foresee keeps it from sharing the earlier indices.
    rows = tl.program_id(0) // KV_HEADS * ROWS + tl.minimum(count, 0) + tl.arange(0, ROWS)[:, None]
    head, dims = tl.program_id(0) % KV_HEADS * GROUP + rows % GROUP, tl.arange(0, values.shape[1])
    at = ((first_token + rows // GROUP).to(tl.int64) * HEADS + head) * SIZE + dims[None, :]
    inside = (rows < count * GROUP) & (dims[None, :] < SIZE)
    tl.store(out + at, values.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _oldest(record: tl.tensor, position: tl.tensor, layer_window: tl.tensor) -> tl.tensor:
    """The first key after the sinks that a query at `position` sees."""
    sinks, window, dropped = tl.load(record + 4), tl.load(record + 5), tl.load(record + 6)
    reach = tl.minimum(tl.where(window > 0, window, _UNLIMITED), layer_window)
    return tl.maximum(position - reach + 1, sinks + dropped)


@triton.jit
def _opening(learned_sinks: tl.tensor, rows: tl.tensor, PADDED_SIZE: tl.constexpr) -> tl.tuple:
    """A softmax before any key: peak [rows], total [rows], and the mix of values [rows, size]."""
    peak, total = tl.full(rows.shape, _NO_PEAK, tl.float32), tl.zeros(rows.shape, tl.float32)
    if learned_sinks is not None:  # a score with no value
        peak, total = tl.load(learned_sinks + rows) * _LOG2_E, total + 1
    return peak, total, tl.zeros([rows.shape[0], PADDED_SIZE], tl.float32)


@triton.jit
def _walk(
    q: tl.tensor,  # [rows, key size]
    latent_q: tl.tensor,  # [rows, size], or None
    bias: tl.tensor,  # [rows] where each one's relative bias starts, or None
    origin: tl.tensor,  # [rows] the position from which distances are counted
    sums: tl.tuple,
    paged: tl.tuple,  # this head's keys and values, their blocks' stride, and the block table
    seen: tl.tuple,  # [rows] each: the oldest and the newest position that a row sees
    span: tl.tuple,  # the positions to walk; without `MASKED`, whole tiles that every row sees
    dropped: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    BLOCK_SIZE: tl.constexpr = SHAPE[0]
    SLOT_STRIDE: tl.constexpr = SHAPE[1]
    KEYS: tl.constexpr = SHAPE[2]
    KEY_SIZE: tl.constexpr = SHAPE[3]
    SIZE: tl.constexpr = SHAPE[4]
    EXTENT: tl.constexpr = SHAPE[5]
    peak, total, mix = sums
    keys, values, block_stride, table = paged
    low, high = span
    for start in range(low // KEYS * KEYS, high, KEYS):
        positions = start + tl.arange(0, KEYS)
        stored = positions - dropped
        if MASKED:  # what no row sees may be NaN, which a weight of 0 would not hide
            stored = tl.minimum(tl.maximum(positions, low), high - 1) - dropped
        block = tl.load(table + stored // BLOCK_SIZE).to(tl.int64)
        at = (block * block_stride + stored % BLOCK_SIZE * SLOT_STRIDE)[:, None]
        k = _load_heads(keys + at, KEY_SIZE, q.shape[1]).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if latent_q is not None:
            v = _load_heads(values + at, SIZE, mix.shape[1]).to(q.dtype)
            scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="ieee")
        if bias is not None:
            distance = origin[:, None] - positions[None, :]
            within = (distance >= 0) & (distance < EXTENT)
            scores += tl.load(bias[:, None] + distance, mask=within, other=0.0).to(tl.float32)
        if MASKED:
            after, before = (
                positions[None, :] >= seen[0][:, None],
                positions[None, :] <= seen[1][:, None],
            )
            scores = tl.where(after & before, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -higher[:, None])).to(q.dtype)
        fade = tl.exp2(peak - higher)
        added = tl.dot(weights, tl.full([KEYS, 16], 1, q.dtype), input_precision="ieee")
        total = tl.fma(total, fade, tl.max(added, 1))
        if latent_q is None:
            v = _load_heads(values + at, SIZE, mix.shape[1]).to(q.dtype)
        mix = tl.dot(weights, v, mix * fade[:, None], input_precision="ieee")
        peak = higher
    return peak, total, mix


@triton.jit
def _load_heads(heads: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, PADDED)[None, :]
    at = heads + dims
    return tl.load(at) if PADDED == SIZE else tl.load(at, mask=dims < SIZE, other=0.0)


@triton.jit
def _hand_in(
    sums: tl.tuple,
    own: tl.tuple,
    share_sums: tl.tensor,
    share_mixes: tl.tensor,
    share: tl.tensor,
    sharing: tl.tensor,
    real: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Fold a segment into `sums`, or leave it for `_fold_kernel`."""
    if share_sums is None:  # noqa: SIM114 (known as it compiles, and the next only as it runs)
        sums = _fold(sums, own)
    elif sharing == 1:
        sums = _fold(sums, own)
    else:
        peak, total, mix = own
        dims = tl.arange(0, mix.shape[1])[None, :]
        tl.store(share_sums + 2 * share, peak, mask=real)
        tl.store(share_sums + 2 * share + 1, total, mask=real)
        tl.store(
            share_mixes + share[:, None] * SIZE + dims, mix, mask=real[:, None] & (dims < SIZE)
        )
    return sums


@triton.jit
def _fold(sums: tl.tuple, other: tl.tuple) -> tl.tuple:
    peak, total, mix = sums
    other_peak, other_total, other_mix = other
    higher = tl.maximum(peak, other_peak)
    fade, other_fade = tl.exp2(peak - higher), tl.exp2(other_peak - higher)
    total = tl.fma(other_total, other_fade, total * fade)
    return higher, total, tl.fma(other_mix, other_fade[:, None], mix * fade[:, None])


@triton.jit
def _finish(sums: tl.tuple) -> tl.tensor:
    return sums[2] / sums[1][:, None]
