# mypy: disable-error-code="untyped-decorator"
"""Gates: an MLP's activation(gate) * up in one pass, and a sigmoid's."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.layers import Activation

_COLUMNS = 1024


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    """[..., 2N], gate first, to [..., N]."""
    width = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    launch(
        _gate_kernel,
        (out.numel() // width, triton.cdiv(width, _COLUMNS)),
        gate_up.contiguous(),
        out,
        WIDTH=width,
        ACTIVATION=activation,
        COLUMNS=_COLUMNS,
    )
    return out


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    """x [T, N] * sigmoid(gates [T, N] or [T, 1])."""
    rows, width = x.shape
    if gates.shape not in ((rows, width), (rows, 1)):
        raise ValueError("there must be one gate for each column, or one for all")
    out = x.new_empty(rows, width)
    launch(
        _sigmoid_gate_kernel,
        (rows, triton.cdiv(width, _COLUMNS)),
        x.contiguous(),
        gates.contiguous(),
        out,
        WIDTH=width,
        GATES=gates.shape[1],
        COLUMNS=_COLUMNS,
    )
    return out


@triton.jit
def _sigmoid_gate_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gates + row * GATES + columns % GATES, mask=inside, other=0.0).to(tl.float32)
    gated = tl.load(x + row * WIDTH + columns, mask=inside, other=0.0) * tl.sigmoid(gate)
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _gate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    gated = apply_gate(gate, up, ACTIVATION)
    tl.store(out + row + columns, gated.to(out.dtype.element_ty), mask=inside)


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    z = gate
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y); the factor is sqrt(8 / pi)
        z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    if ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, 7.0)
        z, up = 1.702 * gate, tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
    return gate * tl.sigmoid(z) * up
