# mypy: disable-error-code="untyped-decorator"
"""A matmul whose every output is summed in one order, whatever the number of rows.

cuBLAS picks its tiles, and may split K, by the shape of the batch. Here one compiled kernel
serves a weight at every batch size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch

_TILE = 64
_BAND = 8  # row tiles that run side by side, and so share each weight tile in L2


def fixed_order_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """x [..., K] @ weight [N, K].T + bias, as `dtype`."""
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs:
        raise ValueError(f"the weight takes {inputs} inputs, not {x.shape[-1]}")
    out = torch.empty(*x.shape[:-1], outputs, dtype=dtype, device=x.device)
    rows = x.numel() // inputs
    row_tiles = triton.cdiv(rows, _TILE)
    launch(
        _matmul_kernel,
        (min(row_tiles, _BAND), triton.cdiv(outputs, _TILE), triton.cdiv(row_tiles, _BAND)),
        x.contiguous(),
        weight,
        bias,
        out,
        rows,
        outputs,
        inputs,
        TILE=_TILE,
        BAND=_BAND,
        DEPTH=128 if weight.itemsize == 2 else 32,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    TILE: tl.constexpr,
    BAND: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first_row = (tl.program_id(2) * BAND + tl.program_id(0)) * TILE
    if first_row >= rows:
        return
    m = (first_row + tl.arange(0, TILE)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)
        across, down = k[None, :], k[:, None]
        a = tl.load(x + m * inputs + across, mask=(m < rows) & (across < inputs), other=0.0)
        b = tl.load(weight + n * inputs + down, mask=(n < outputs) & (down < inputs), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, mask=n < outputs, other=0.0).to(tl.float32)
    tl.store(out + m * outputs + n, total.to(out.dtype.element_ty), mask=(m < rows) & (n < outputs))
