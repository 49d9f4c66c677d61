# mypy: disable-error-code="untyped-decorator"
"""The gated delta rule, one token after another for prompts and decodes alike.

Every batch runs the same three compiled kernels, so neither chunking nor neighbours change a bit.
Each part of a state belongs to one program, which can therefore update it in place.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.staging import StateTables
from headrace.engine.backends.layers import GatedDelta

_CHANNELS = 256  # of the convolution, for one program
_ROWS = 8  # of a head's matrix [value_dim, key_dim]; the fastest on an H100, with one warp


def gated_delta(
    projected: Tensor, delta: GatedDelta, states: Tensor, tables: StateTables, dtype: torch.dtype
) -> Tensor:
    """`states` is one layer's, [slots, state_size]. Rows of padding get arbitrary values."""
    tokens, heads = len(projected), delta.value_heads
    if projected.shape[1] != delta.inputs or states.shape[1] < delta.state_size:
        raise ValueError("the delta layer does not fit its input or its states")
    projected = projected.contiguous()
    mixed = projected.new_empty(tokens, delta.channels, dtype=torch.float32)
    read = projected.new_empty(tokens, delta.outputs, dtype=torch.float32)
    out = torch.empty_like(read, dtype=dtype)
    shared = (projected, mixed, states, tables.sequences, tables.saves)
    sizes = {"INPUTS": delta.inputs, "CHANNELS": delta.channels}
    launch(
        _convolve_kernel,
        (triton.cdiv(delta.channels, _CHANNELS), len(tables.sequences)),
        *shared,
        delta.convolution,
        **sizes,
        SLOT=states.stride(0),
        HISTORY=delta.matrix_size,
        BLOCK=_CHANNELS,
        num_warps=2,
        enable_fp_fusion=False,
    )
    launch(
        _recur_kernel,
        (triton.cdiv(delta.value_dim, _ROWS), heads, len(tables.sequences)),
        *shared,
        delta.decay_rate,
        delta.step_bias,
        read,
        **sizes,
        SLOT=states.stride(0),
        KEY_HEADS=delta.key_heads,
        HEADS=heads,
        KEY=delta.key_dim,
        VALUE=delta.value_dim,
        PADDED=triton.next_power_of_2(delta.key_dim),
        ROWS=_ROWS,
        num_warps=1,
        enable_fp_fusion=False,
    )
    launch(
        _gated_norm_kernel,
        (tokens,),
        projected,
        read,
        out,
        delta.norm.weight,
        delta.norm.eps,
        **sizes,
        HEADS=heads,
        VALUE=delta.value_dim,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED=triton.next_power_of_2(delta.value_dim),
    )
    return out


@triton.jit
def _sequence(sequences: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first token, the one after its last, its slot, and 1 if that holds a state yet."""
    record = sequences + 4 * index
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def _convolve_kernel(
    projected: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    sequences: tl.tensor,
    saves: tl.tensor,
    weight: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOT: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, end, slot, resumes = _sequence(sequences, tl.program_id(1))
    if first == end:
        return
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    histories = states + HISTORY + channels
    own = histories + slot.to(tl.int64) * SLOT
    x0, x1, x2 = _load_three(own, channels < CHANNELS * resumes, CHANNELS)
    w0, w1, w2 = _load_three(weight + channels, inside, CHANNELS)
    w3 = tl.load(weight + 3 * CHANNELS + channels, mask=inside, other=0.0)
    for token in tl.range(first, end, num_stages=4):
        row = tl.cast(token, tl.int64)
        x3 = tl.load(projected + row * INPUTS + channels, mask=inside, other=0.0).to(tl.float32)
        y = tl.fma(x3, w3, tl.fma(x2, w2, tl.fma(x1, w1, x0 * w0)))
        tl.store(mixed + row * CHANNELS + channels, y * tl.sigmoid(y), mask=inside)
        x0, x1, x2 = x1, x2, x3
        save = tl.load(saves + token)
        if save >= 0:
            _store_three(histories + save.to(tl.int64) * SLOT, x0, x1, x2, inside, CHANNELS)
    _store_three(own, x0, x1, x2, inside, CHANNELS)


@triton.jit
def _load_three(at: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr) -> tuple[tl.tensor, ...]:
    first, second = tl.load(at, mask=mask, other=0.0), tl.load(at + STRIDE, mask=mask, other=0.0)
    return first, second, tl.load(at + 2 * STRIDE, mask=mask, other=0.0)


@triton.jit
def _store_three(
    at: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr
) -> None:
    tl.store(at, a, mask=mask)
    tl.store(at + STRIDE, b, mask=mask)
    tl.store(at + 2 * STRIDE, c, mask=mask)


@triton.jit
def _recur_kernel(
    projected: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    sequences: tl.tensor,
    saves: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    read: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first, end, slot, resumes = _sequence(sequences, tl.program_id(2))
    if first == end:
        return
    head, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    is_row, is_dim = rows < VALUE, dims < KEY
    outputs, inside = head * VALUE + rows, is_row[:, None] & is_dim
    queries = mixed + head // (HEADS // KEY_HEADS) * KEY + dims
    cells = states + outputs[:, None] * KEY + dims
    rate, bias = tl.load(decay_rate + head), tl.load(step_bias + head)
    stored = is_row[:, None] & (dims < KEY * resumes)
    state = tl.load(cells + slot.to(tl.int64) * SLOT, mask=stored, other=0.0)
    for token in tl.range(first, end, num_stages=4):
        row = tl.cast(token, tl.int64)
        query = tl.load(queries + row * CHANNELS, mask=is_dim, other=0.0)
        key = tl.load(queries + row * CHANNELS + KEY_HEADS * KEY, mask=is_dim, other=0.0)
        values = mixed + row * CHANNELS + 2 * KEY_HEADS * KEY
        value = tl.load(values + outputs, mask=is_row, other=0.0)
        scalars = projected + row * INPUTS + CHANNELS + HEADS * VALUE + head
        strength = tl.sigmoid(tl.load(scalars).to(tl.float32))
        step = _softplus(tl.load(scalars + HEADS).to(tl.float32) + bias)

        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
        state *= tl.exp(-rate * step)
        change = (value - tl.sum(state * key, 1)) * strength
        state += change[:, None] * key
        tl.store(read + row * (HEADS * VALUE) + outputs, tl.sum(state * query, 1), mask=is_row)
        save = tl.load(saves + token)
        if save >= 0:
            tl.store(cells + save.to(tl.int64) * SLOT, state, mask=inside)
    tl.store(cells + slot.to(tl.int64) * SLOT, state, mask=inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the tiny steps of the heads that remember longest.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit
def _gated_norm_kernel(
    projected: tl.tensor,
    read: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    INPUTS: tl.constexpr,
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
    gate = tl.load(projected + row * INPUTS + CHANNELS + columns, mask=inside, other=0.0)
    gate = gate.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE + eps)[:, None]
    x *= tl.load(weight + dims, mask=dims < VALUE, other=0.0) * gate * tl.sigmoid(gate)
    tl.store(out + row * (HEADS * VALUE) + columns, x.to(out.dtype.element_ty), mask=inside)
