# mypy: disable-error-code="untyped-decorator"
"""The gated delta rule. See recurrent.py, and `GatedDelta` for the rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.convolution import convolve
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.recurrent import (
    MATRIX_ROWS,
    check_fit,
    load_sequence,
    softplus,
)
from headrace.engine.backends.cuda.kernels.rows import as_rows
from headrace.engine.backends.cuda.staging import StateTables
from headrace.engine.backends.layers import Convolution, GatedDelta


def gated_delta(
    projected: Tensor, delta: GatedDelta, states: Tensor, tables: StateTables, dtype: torch.dtype
) -> Tensor:
    check_fit(projected, delta.inputs, states, delta.state_size)
    projected, tokens, heads = as_rows(projected), len(projected), delta.value_heads
    convolution, history = Convolution(delta.convolution, silu=True), states[:, delta.matrix_size :]
    inputs = projected[:, : delta.channels]
    mixed = convolve(inputs, None, convolution, history, tables, torch.float32)
    factors = mixed.new_empty(tokens, 2, heads)
    launch(
        _prepare_kernel,
        (tokens,),
        projected,
        projected.stride(0),
        mixed,
        factors,
        delta.decay_rate,
        delta.step_bias,
        CHANNELS=delta.channels,
        KEY_HEADS=delta.key_heads,
        HEADS=heads,
        KEY=delta.key_dim,
        VALUE=delta.value_dim,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_KEY_HEADS=triton.next_power_of_2(2 * delta.key_heads),
        PADDED=triton.next_power_of_2(delta.key_dim),
    )
    read = projected.new_empty(tokens, delta.outputs, dtype=torch.float32)
    out = torch.empty_like(read, dtype=dtype)
    launch(
        _recur_kernel,
        (triton.cdiv(delta.value_dim, MATRIX_ROWS), heads, len(tables.sequences)),
        mixed,
        factors,
        states,
        states.stride(0),
        *tables,
        read,
        CHANNELS=delta.channels,
        KEY_HEADS=delta.key_heads,
        HEADS=heads,
        KEY=delta.key_dim,
        VALUE=delta.value_dim,
        PADDED=triton.next_power_of_2(delta.key_dim),
        ROWS=MATRIX_ROWS,
        num_warps=1,
        enable_fp_fusion=False,
    )
    launch(
        _gated_norm_kernel,
        (tokens,),
        projected,
        projected.stride(0),
        read,
        out,
        delta.norm.weight,
        delta.norm.eps,
        SILU=delta.gate == "silu",
        CHANNELS=delta.channels,
        HEADS=heads,
        VALUE=delta.value_dim,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED=triton.next_power_of_2(delta.value_dim),
    )
    return out


@triton.jit
def _prepare_kernel(
    projected: tl.tensor,
    stride: tl.tensor,
    mixed: tl.tensor,  # whose queries and keys are normed in place
    factors: tl.tensor,  # [T, 2, heads] how much of the state stays, and the update's strength
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KEY_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Does all that needs no state for all tokens at once, so that the recurrence need not."""
    row = tl.program_id(0).to(tl.int64)
    vectors, dims = tl.arange(0, PADDED_KEY_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    at = mixed + row * CHANNELS + vectors * KEY + dims  # the queries, and then the keys
    inside = (vectors < 2 * KEY_HEADS) & (dims < KEY)
    x = tl.load(at, mask=inside, other=0.0)
    squares = (tl.sum(x * x, 1)[:, None] + 1e-6) * tl.where(vectors < KEY_HEADS, KEY, 1)
    tl.store(at, x * tl.rsqrt(squares), mask=inside)

    heads = tl.arange(0, PADDED_HEADS)
    real, scalars = heads < HEADS, projected + row * stride + CHANNELS + HEADS * VALUE + heads
    strength = tl.sigmoid(tl.load(scalars, mask=real, other=0.0).to(tl.float32))
    step = tl.load(scalars + HEADS, mask=real, other=0.0).to(tl.float32)
    step = softplus(step + tl.load(step_bias + heads, mask=real, other=0.0))
    fade = tl.exp(-tl.load(decay_rate + heads, mask=real, other=0.0) * step)
    tl.store(factors + row * (2 * HEADS) + heads, fade, mask=real)
    tl.store(factors + row * (2 * HEADS) + HEADS + heads, strength, mask=real)


@triton.jit
def _recur_kernel(
    mixed: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    sequences: tl.tensor,
    saves: tl.tensor,
    read: tl.tensor,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first, end, slot, resumes = load_sequence(sequences, tl.program_id(2))
    if first == end:
        return
    head, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    is_row, is_dim = rows < VALUE, dims < KEY
    outputs, inside = head * VALUE + rows, is_row[:, None] & is_dim
    queries = mixed + head // (HEADS // KEY_HEADS) * KEY + dims
    cells = states + outputs[:, None] * KEY + dims
    stored = is_row[:, None] & (dims < KEY * resumes)
    state = tl.load(cells + slot.to(tl.int64) * slot_stride, mask=stored, other=0.0)
    for token in tl.range(first, end, num_stages=4):
        row = tl.cast(token, tl.int64)
        query = tl.load(queries + row * CHANNELS, mask=is_dim, other=0.0)
        key = tl.load(queries + row * CHANNELS + KEY_HEADS * KEY, mask=is_dim, other=0.0)
        values = mixed + row * CHANNELS + 2 * KEY_HEADS * KEY
        value = tl.load(values + outputs, mask=is_row, other=0.0)
        own = factors + row * (2 * HEADS) + head
        fade, strength = tl.load(own), tl.load(own + HEADS)

        state *= fade
        change = (value - tl.sum(state * key, 1)) * strength
        state += change[:, None] * key
        tl.store(read + row * (HEADS * VALUE) + outputs, tl.sum(state * query, 1), mask=is_row)
        save = tl.load(saves + token)
        if save >= 0:
            tl.store(cells + save.to(tl.int64) * slot_stride, state, mask=inside)
    tl.store(cells + slot.to(tl.int64) * slot_stride, state, mask=inside)


@triton.jit
def _gated_norm_kernel(
    projected: tl.tensor,
    stride: tl.tensor,
    read: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)[None, :]
    columns, inside = heads * VALUE + dims, (heads < HEADS) & (dims < VALUE)
    x = tl.load(read + row * (HEADS * VALUE) + columns, mask=inside, other=0.0)
    gate = tl.load(projected + row * stride + CHANNELS + columns, mask=inside, other=0.0)
    gate = gate.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE + eps)[:, None]
    gain = tl.load(weight + dims, mask=dims < VALUE, other=0.0)
    if SILU:
        gain = gain * gate
    x *= gain * tl.sigmoid(gate)
    tl.store(out + row * (HEADS * VALUE) + columns, x.to(out.dtype.element_ty), mask=inside)
