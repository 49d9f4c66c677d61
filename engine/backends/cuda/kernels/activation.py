# mypy: disable-error-code="untyped-decorator"
"""Elementwise kernels: an activation, alone or as a gate, and the scale of a token's position."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import as_rows
from headrace.engine.backends.layers import GATE_SOFTCAP, UP_SOFTCAP, Activation

_COLUMNS = 1024
_GATE_CAP, _UP_CAP = tl.constexpr(GATE_SOFTCAP), tl.constexpr(UP_SOFTCAP)


def activate(gate: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    """activation(gate), times `up` if given. Either may have one column, which then serves all."""
    other = gate if up is None else up
    shape = torch.broadcast_shapes(gate.shape, other.shape)
    if gate.shape[:-1] != other.shape[:-1]:
        raise ValueError("a gate must have as many rows as what it multiplies")
    out = gate.new_empty(shape, dtype=torch.promote_types(gate.dtype, other.dtype))
    gate, other = as_rows(gate), as_rows(other)
    launch(
        _activate_kernel,
        (len(gate), triton.cdiv(shape[-1], _COLUMNS)),
        out,
        gate,
        gate.stride(0),
        None if up is None else other,
        other.stride(0),
        WIDTH=shape[-1],
        GATES=gate.shape[1],
        UPS=other.shape[1],
        ACTIVATION=activation,
        COLUMNS=_COLUMNS,
    )
    return out


def scale_by_position(x: Tensor, beta: float, period: int, tokens: Tensor) -> Tensor:
    """Does `Operations.scale_by_position`, with the positions in `GroupTables.tokens`."""
    x, out = as_rows(x), x.new_empty(x.shape)
    launch(
        _position_scale_kernel,
        (len(x), triton.cdiv(x.shape[1], _COLUMNS)),
        out,
        x,
        x.stride(0),
        tokens,
        float(beta),
        period,
        WIDTH=x.shape[1],
        COLUMNS=_COLUMNS,
    )
    return out


@triton.jit
def _activate_kernel(
    out: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    ups: tl.tensor,
    up_stride: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    UPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = _load_row(gates + row * gate_stride, columns, GATES)
    up = 1.0 if ups is None else _load_row(ups + row * up_stride, columns, UPS)
    gated = apply_gate(gate, up, ACTIVATION)
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), mask=columns < WIDTH)


@triton.jit
def _position_scale_kernel(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    beta: tl.tensor,
    period: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    periods = tl.maximum(tl.load(tokens + 3 * row + 1), 0) // period
    scaled = _load_row(x + row * stride, columns, WIDTH) * (1 + beta * tl.log(1.0 + periods))
    tl.store(out + row * WIDTH + columns, scaled.to(out.dtype.element_ty), mask=columns < WIDTH)


@triton.jit
def _load_row(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Float32. A row of one column is repeated."""
    if WIDTH == 1:
        columns *= 0
    return tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        gate *= tl.sigmoid(gate)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y); the factor is sqrt(8 / pi)
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == "sigmoid":
        gate = tl.sigmoid(gate)
    elif ACTIVATION == "relu2":
        gate = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION == "tanh":
        gate = _tanh(gate)
    elif ACTIVATION == "softcapped_swiglu":
        gate = _GATE_CAP * _tanh(gate / _GATE_CAP) * tl.sigmoid(gate)
        up = _UP_CAP * _tanh(up / _UP_CAP)
    else:
        tl.static_assert(ACTIVATION == "clamped_swiglu")
        gate, up = tl.minimum(gate, 7.0), tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
        gate *= tl.sigmoid(1.702 * gate)
    return gate * up


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1
