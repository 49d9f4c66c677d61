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
        GELU={"silu": False, "gelu_tanh": True}[activation],
        COLUMNS=_COLUMNS,
    )
    return out


@triton.jit
def _gate_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    z = gate
    if GELU:  # (1 + tanh(y)) / 2 is sigmoid(2y), and the factor is 2 * sqrt(2 / pi)
        z = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    tl.store(out + row + columns, (gate * tl.sigmoid(z) * up).to(out.dtype.element_ty), mask=inside)
