# mypy: disable-error-code="untyped-decorator"
"""Norms and rotates queries and keys, and stores keys and values in the paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.layers import Attention
from headrace.engine.backends.reference.fp8 import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)


def rotate_and_store(
    qkv: Tensor,
    attention: Attention,
    keys: Tensor,
    values: Tensor,
    tokens: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The queries [T, heads, head_dim], and those that see sinks (set only where there are any)."""
    rope, query_norm, key_norm = attention.rope, attention.query_norm, attention.key_norm
    group = attention.heads // attention.kv_heads
    queries = keys.new_empty(len(qkv), attention.heads, attention.head_dim, dtype=dtype)
    sink_queries = queries.new_empty(queries.shape)
    launch(
        _rotary_kernel,
        (len(qkv), attention.kv_heads),
        qkv.contiguous(),
        queries,
        sink_queries,
        keys,
        values,
        tokens,
        rope.frequencies.contiguous() if rope else None,
        float(rope.scale) if rope else 1.0,
        query_norm.weight.contiguous() if query_norm else None,
        query_norm.eps if query_norm else 0.0,
        key_norm.weight.contiguous() if key_norm else None,
        key_norm.eps if key_norm else 0.0,
        KV_HEADS=attention.kv_heads,
        GROUP=group,
        PADDED_GROUP=triton.next_power_of_2(group),
        SIZE=attention.head_dim,
        PADDED_SIZE=triton.next_power_of_2(attention.head_dim),
        PAIRS=len(rope.frequencies) if rope else 0,
        num_warps=2,
    )
    return queries, sink_queries


@triton.jit
def _rotary_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    sink_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    frequencies: tl.tensor,
    scale: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """One program takes one token's KV head and the query heads that share it."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    record = tokens + 3 * token  # see `DeviceBatch.tokens`
    slot, position, sink_position = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    if slot < 0:
        return
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    inside = dims < SIZE
    row = qkv + token * (GROUP + 2) * KV_HEADS * SIZE
    cos, sin = _turn(position, frequencies, scale, dims, PAIRS)

    key_head = row + (GROUP * KV_HEADS + kv_head) * SIZE
    k, k_partner = _load_heads(key_head, inside, key_weight, key_eps, dims, SIZE, PAIRS)
    cached = (slot.to(tl.int64) * KV_HEADS + kv_head) * SIZE + dims
    _store_cached(keys + cached, k * cos + k_partner * sin, inside)
    v = tl.load(key_head + KV_HEADS * SIZE + dims, mask=inside)
    _store_cached(values + cached, v.to(tl.float32), inside)

    members = tl.arange(0, PADDED_GROUP)[:, None]
    heads, real = (kv_head * GROUP + members) * SIZE, inside & (members < GROUP)
    q, q_partner = _load_heads(row + heads, real, query_weight, query_eps, dims, SIZE, PAIRS)
    at = token * GROUP * KV_HEADS * SIZE + heads + dims
    tl.store(queries + at, (q * cos + q_partner * sin).to(queries.dtype.element_ty), mask=real)
    if sink_position >= 0:
        near_cos, near_sin = _turn(sink_position, frequencies, scale, dims, PAIRS)
        near = q * near_cos + q_partner * near_sin
        tl.store(sink_queries + at, near.to(queries.dtype.element_ty), mask=real)


@triton.jit
def _store_cached(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if at.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.clamp(x, -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(at, x.to(at.dtype.element_ty), mask=mask)


@triton.jit
def _turn(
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
def _load_heads(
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
