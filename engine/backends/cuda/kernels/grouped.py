# mypy: disable-error-code="untyped-decorator"
"""A small matmul for each head, in one launch. Each output is summed in order, as in matmul.py."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import as_rows
from headrace.engine.backends.cuda.tiles import plain_tile
from headrace.engine.backends.layers import GroupedLinear


@dataclass(eq=False)
class StackedGroups(GroupedLinear):
    weight: Tensor  # [groups, N, K]


def grouped_linear(x: Tensor, linear: StackedGroups) -> Tensor:
    """[T, groups * K] to [T, groups * N], in the weight's type."""
    if x.shape[1] != linear.groups * linear.inputs:
        raise ValueError(
            f"the weights take {linear.groups} x {linear.inputs} inputs, not {x.shape[1]}"
        )
    x, tile = as_rows(x), plain_tile(linear.weight.itemsize)
    out = linear.weight.new_empty(len(x), linear.groups * linear.outputs)
    launch(
        _grouped_kernel,
        (triton.cdiv(len(x), tile.m), triton.cdiv(linear.outputs, tile.n), linear.groups),
        out,
        x,
        x.stride(0),
        linear.weight,
        len(x),
        GROUPS=linear.groups,
        INPUTS=linear.inputs,
        OUTPUTS=linear.outputs,
        M=tile.m,
        N=tile.n,
        K=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _grouped_kernel(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    m = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    n, group = tl.program_id(1) * N + tl.arange(0, N), tl.program_id(2)
    x_rows = x + m * stride + group * INPUTS
    weight_rows = weight + (group * OUTPUTS + tl.minimum(n, OUTPUTS - 1)[:, None]) * INPUTS
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, INPUTS, K):
        k = start + tl.arange(0, K)[None, :]
        a = tl.load(x_rows + k, mask=(m < rows) & (k < INPUTS), other=0.0)
        b = tl.load(weight_rows + k, mask=k < INPUTS, other=0.0)
        total = tl.dot(a.to(b.dtype), tl.trans(b), total, input_precision="ieee")
    at = (m * GROUPS + group) * OUTPUTS + n[None, :]
    tl.store(out + at, total.to(out.dtype.element_ty), mask=(m < rows) & (n < OUTPUTS)[None, :])
