# mypy: disable-error-code="untyped-decorator"
"""The gate of an MLP: activation(gate) * up in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.base import Activation
from headrace.engine.backends.cuda.kernels.launch import launch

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
