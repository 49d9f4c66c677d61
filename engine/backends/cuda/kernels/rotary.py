# mypy: disable-error-code="untyped-decorator"
"""Norms and rotates queries and keys, and stores keys and values in the paged cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import as_rows
from headrace.engine.backends.cuda.staging import GroupTables
from headrace.engine.backends.layers import Attention
from headrace.engine.backends.reference.fp8 import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)


class Queries(NamedTuple):
    """Ready for attention."""

    rotated: Tensor  # [T, heads, head_dim]
    for_sinks: Tensor  # the same, rotated as the sinks see them; set only where there are any
    latent: Tensor | None = None  # [T, heads * latent_dim], which score the values too


def rotate_and_store(
    queries: Tensor | None,  # [T, heads * head_dim]
    new: tuple[Tensor, Tensor] | None,  # keys and values, [T, kv_heads * their size]
    attention: Attention,
    keys: Tensor,  # [blocks, block_size, kv_heads, head_dim]
    values: Tensor,  # the same with a size of their own, and with the keys' strides
    tables: GroupTables,
    dtype: torch.dtype,
) -> Queries | None:
    """Rotates the queries, or stores the new keys and values, or does both in one launch."""
    rope, query_norm, key_norm = attention.rope, attention.query_norm, attention.key_norm
    group, size = attention.heads // attention.kv_heads, attention.head_dim
    sources = [None if x is None else as_rows(x) for x in (queries, *(new or (None, None)))]
    rows = next(len(x) for x in sources if x is not None)
    rotated = for_sinks = None
    if queries is not None:
        rotated = queries.new_empty(rows, attention.heads, size, dtype=dtype)
        for_sinks = torch.empty_like(rotated)
    launch(
        _rotary_kernel,
        (rows, attention.kv_heads),
        tables.tokens,
        *sources,
        *(0 if x is None else x.stride(0) for x in sources),
        rotated,
        for_sinks,
        keys,
        values,
        keys.stride(0),
        rope.frequencies.contiguous() if rope else None,
        float(rope.scale) if rope else 1.0,
        rope.axes if rope else None,
        tables.image_places,
        query_norm.weight.contiguous() if query_norm else None,
        query_norm.eps if query_norm else 0.0,
        key_norm.weight.contiguous() if key_norm else None,
        key_norm.eps if key_norm else 0.0,
        BLOCK_SIZE=keys.shape[1],
        SLOT_STRIDE=keys.stride(1),
        KV_HEADS=attention.kv_heads,
        GROUP=group,
        PADDED_GROUP=triton.next_power_of_2(group),
        SIZE=size,
        PADDED_SIZE=triton.next_power_of_2(size),
        VALUE=values.shape[3],
        PADDED_VALUE=triton.next_power_of_2(values.shape[3]),
        PAIRS=len(rope.frequencies) if rope else 0,
        num_warps=2 if group * size <= 4096 else 8,
    )
    return None if rotated is None or for_sinks is None else Queries(rotated, for_sinks)


@triton.jit
def _rotary_kernel(
    tokens: tl.tensor,
    new_queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    queries: tl.tensor,
    sink_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    axes: tl.tensor,
    image_places: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """One program takes one token's KV head and the query heads that share it."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    record = tokens + 3 * token
    slot, position, moved_back = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    if slot < 0:
        return
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    inside = dims < SIZE
    if axes is not None:  # a position for each dimension
        axis = tl.load(axes + dims % PAIRS)
        position = position + tl.load(image_places + 3 * token + axis - 1, mask=axis > 0, other=0)
    cos, sin = turn(position, frequencies, scale, dims, PAIRS)

    if new_keys is not None:
        cached = (slot // BLOCK_SIZE).to(tl.int64) * block_stride + slot % BLOCK_SIZE * SLOT_STRIDE
        key_head = new_keys + token * key_stride + kv_head * SIZE
        k, k_partner = load_heads(key_head, inside, key_weight, key_eps, dims, SIZE, PAIRS)
        store_cached(keys + cached + kv_head * SIZE + dims, k * cos + k_partner * sin, inside)
        value_dims = tl.arange(0, PADDED_VALUE)
        columns, is_value = kv_head * VALUE + value_dims, value_dims < VALUE
        v = tl.load(new_values + token * value_stride + columns, mask=is_value)
        store_cached(values + cached + columns, v.to(tl.float32), is_value)

    if new_queries is not None:
        members = tl.arange(0, PADDED_GROUP)[:, None]
        heads, real = (kv_head * GROUP + members) * SIZE, inside & (members < GROUP)
        own = new_queries + token * query_stride + heads
        q, q_partner = load_heads(own, real, query_weight, query_eps, dims, SIZE, PAIRS)
        at = token * GROUP * KV_HEADS * SIZE + heads + dims
        tl.store(queries + at, (q * cos + q_partner * sin).to(queries.dtype.element_ty), mask=real)
        if moved_back >= 0:
            near_cos, near_sin = turn(position - moved_back, frequencies, scale, dims, PAIRS)
            near = q * near_cos + q_partner * near_sin
            tl.store(sink_queries + at, near.to(queries.dtype.element_ty), mask=real)


@triton.jit
def store_cached(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if at.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.clamp(x, -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(at, x.to(at.dtype.element_ty), mask=mask)


@triton.jit
def turn(
    position: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    dims: tl.tensor,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The factors [1, size] of each dimension and of its partner."""
    cos, sin = tl.full(dims.shape, 1.0, tl.float32), tl.zeros(dims.shape, tl.float32)
    if PAIRS > 0:
        # Only the reduction to one turn needs float64, which most GPUs are slow at.
        wide = position.to(tl.float64) * tl.load(frequencies + dims % PAIRS)
        wide -= tl.floor(wide * 0.15915494309189535 + 0.5) * 6.283185307179586
        angle, rotated = wide.to(tl.float32), dims < 2 * PAIRS
        cos = tl.where(rotated, tl.cos(angle) * scale, cos)
        sin = tl.where(rotated, tl.sin(angle) * tl.where(dims < PAIRS, -scale, scale), sin)
    return cos, sin


@triton.jit
def load_heads(
    heads: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    dims: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Normed heads [heads, size], and the same with each dimension swapped for its partner."""
    partners, rotated = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS), dims < 2 * PAIRS
    x = tl.load(heads + dims, mask=real, other=0.0).to(tl.float32)
    swapped = tl.load(heads + partners, mask=real & rotated, other=0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        x *= factor * tl.load(weight + dims, mask=dims < SIZE, other=0.0)
        swapped *= factor * tl.load(weight + partners, mask=rotated, other=0.0)
    return x, swapped
