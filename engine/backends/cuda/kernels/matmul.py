# mypy: disable-error-code="untyped-decorator"
"""A matmul whose every output is summed in one order, whatever the number of rows.

cuBLAS may split K by the shape of the batch. Here each output has one accumulator, which takes K
in order, and then the tile does not change a bit: so it is free to follow the number of rows.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.engine.backends.cuda.kernels.activation import apply_gate
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import aligned_rows
from headrace.engine.backends.cuda.tiles import Tile, for_scaled_blocks
from headrace.engine.backends.reference.backend import DenseLinear

_BAND = tl.constexpr(8)  # row tiles that run side by side, and so share each weight tile in L2


@dataclass(eq=False)
class TiledLinear(DenseLinear):
    """If gated, the rows of weight, bias and scales alternate gate and up."""

    scales: Tensor | None = None  # of an FP8 weight, as in `Fp8Linear`

    @property
    def is_block_scaled(self) -> bool:
        return self.scales is not None and self.scales.ndim == 2


def fixed_order_linear(
    x: Tensor, x_scales: Tensor | None, linear: TiledLinear, tile: Tile, dtype: torch.dtype
) -> Tensor:
    """x [M, K] in the weight's type to [M, N] as `dtype`, with scales, bias and gate applied."""
    x, weight = aligned_rows(x, linear.weight.dtype), linear.weight
    (rows, inputs), outputs = x.shape, len(weight)
    if inputs != linear.inputs:
        raise ValueError(f"the weight takes {linear.inputs} inputs, not {inputs}")
    out = torch.empty(rows, linear.outputs, dtype=dtype, device=x.device)
    if not rows:
        return out
    tile = for_scaled_blocks(tile) if linear.is_block_scaled else tile
    operands: tuple[object, object] = (x, weight)
    if tma := tile.tma and inputs * x.itemsize % 16 == 0:
        operands = (
            TensorDescriptor.from_tensor(x, [tile.m, tile.k]),
            TensorDescriptor.from_tensor(weight, [tile.n, tile.k]),
        )
    launch(
        _matmul_kernel,
        (triton.cdiv(rows, tile.m) * triton.cdiv(outputs, tile.n),),
        out,
        *operands,
        x_scales,
        linear.scales,
        linear.bias,
        rows,
        outputs,
        inputs,
        x.stride(0),
        linear.outputs,
        M=tile.m,
        N=tile.n,
        K=tile.k,
        SWAP=tile.swap,
        TMA=tma,
        BLOCKS=linear.is_block_scaled,
        RAGGED=not tma and inputs % tile.k != 0,
        ACTIVATION=linear.activation,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # what the compiler would fuse may differ from tile to tile
    )
    return out


@triton.jit
def first_of_tile(
    rows: tl.tensor, outputs: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and first output."""
    in_band = tl.cdiv(outputs, N) * _BAND
    band, place = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(rows, M) - band * _BAND, _BAND)
    return (band * _BAND + place % height) * M, place // height * N


@triton.jit(do_not_specialize=["rows"])
def _matmul_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,  # rows of the weight
    inputs: tl.tensor,
    stride: tl.tensor,  # of `x`
    width: tl.tensor,  # of `out`: half the outputs, if gated
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SWAP: tl.constexpr,
    TMA: tl.constexpr,
    BLOCKS: tl.constexpr,  # each K inputs of the weight have a scale
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    first_row, first_output = first_of_tile(rows, outputs, M, N)
    m, n, k = first_row + tl.arange(0, M), first_output + tl.arange(0, N), tl.arange(0, K)[None, :]
    real = (m < rows)[:, None]
    x_rows = m.to(tl.int64)[:, None] * stride + k
    weight_rows = tl.minimum(n, outputs - 1).to(tl.int64)[:, None] * inputs + k

    total = tl.zeros([N, M] if SWAP else [M, N], tl.float32)
    for start in range(0, inputs, K):
        if TMA:  # reads zeros past the edges
            a, b = x.load([first_row, start]), weight.load([first_output, start])
        elif RAGGED:
            a = tl.load(x + x_rows + start, mask=real & (start + k < inputs), other=0.0)
            b = tl.load(weight + weight_rows + start, mask=start + k < inputs, other=0.0)
        else:
            a = tl.load(x + x_rows + start, mask=real, other=0.0)
            b = tl.load(weight + weight_rows + start)
        if BLOCKS:
            scales = tl.load(weight_scales + start // K * outputs + tl.minimum(n, outputs - 1))
            if SWAP:
                total = tl.fma(tl.dot(b, tl.trans(a)), scales[:, None], total)
            else:
                total = tl.fma(tl.dot(a, tl.trans(b)), scales[None, :], total)
        elif SWAP:
            total = tl.dot(b, tl.trans(a), total, input_precision="ieee")
        else:
            total = tl.dot(a, tl.trans(b), total, input_precision="ieee")
    if SWAP:
        total = tl.trans(total)

    if BLOCKS:
        total *= tl.load(x_scales + m, mask=m < rows, other=0.0)[:, None]
    elif weight_scales is not None:
        of_rows = tl.load(x_scales + m, mask=m < rows, other=0.0)
        total *= of_rows[:, None] * tl.load(weight_scales + n, mask=n < outputs, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + n, mask=n < outputs, other=0.0).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, [M, N // 2, 2]))
        total, n = apply_gate(gate, up, ACTIVATION), first_output // 2 + tl.arange(0, N // 2)
    at = m.to(tl.int64)[:, None] * width + n[None, :]
    tl.store(out + at, total.to(out.dtype.element_ty), mask=real & (n < width)[None, :])
