# mypy: disable-error-code="untyped-decorator"
"""RMS norm, alone or fused with the add to the residual stream, and the clip of heads' lengths."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.fp8 import Quantized, store_quantized
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import as_rows
from headrace.engine.backends.layers import Clip, Norm


class ResidualAdd(NamedTuple):
    """Has a norm take total = residual + branch_norm(x) in place of its input x."""

    residual: Tensor
    branch_norm: Norm | None
    total: Tensor  # contiguous, and written to; it may be the residual itself


def rms_norm(
    x: Tensor,
    norm: Norm,
    dtype: torch.dtype,
    add: ResidualAdd | None = None,
    quantized: Quantized | None = None,  # is filled with the result as well; not with groups
) -> Tensor:
    out, branch_norm = x.new_empty(x.shape, dtype=dtype), add.branch_norm if add else None
    if add and add.residual.shape != x.shape:
        raise ValueError("the residual must have the shape of its branch")
    width, rest = divmod(x.shape[-1], norm.groups)
    if rest or any(each.weight.shape != x.shape[-1:] for each in (norm, branch_norm) if each):
        raise ValueError(f"the norm does not fit its input {tuple(x.shape)}")
    x, padded = as_rows(x), triton.next_power_of_2(width)
    residual = as_rows(add.residual) if add else None
    launch(
        _norm_kernel,
        (len(x), norm.groups),
        x,
        x.stride(0),
        out,
        residual,
        0 if residual is None else residual.stride(0),
        add.total if add else None,
        norm.weight.contiguous(),
        norm.eps,
        branch_norm.weight.contiguous() if branch_norm else None,
        branch_norm.eps if branch_norm else 0.0,
        *(quantized or (None, None)),
        GROUPS=norm.groups,
        WIDTH=width,
        PADDED=padded,
        num_warps=min(16, max(1, padded // 512)),
    )
    return out


def clip_heads(x: Tensor, clip: Clip, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Does `Operations.clip`, with the positions in `GroupTables.tokens`."""
    size, rest = divmod(x.shape[1], clip.heads)
    if rest or (clip.weight is not None and clip.weight.shape != x.shape[1:]):
        raise ValueError(f"the clip does not fit its input {tuple(x.shape)}")
    x, out = as_rows(x), x.new_empty(x.shape, dtype=dtype)
    launch(
        _clip_kernel,
        (len(x), clip.heads),
        out,
        x,
        x.stride(0),
        None if clip.weight is None else clip.weight.contiguous(),
        tokens,
        *map(float, (clip.limit, clip.alpha, clip.floor)),
        HEADS=clip.heads,
        SIZE=size,
        PADDED=triton.next_power_of_2(size),
        num_warps=1,
    )
    return out


@triton.jit
def _norm_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    branch_weight: tl.tensor,
    branch_eps: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,  # of a group
    PADDED: tl.constexpr,
) -> None:
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, PADDED)
    at = row * (GROUPS * WIDTH) + columns
    x = tl.load(source + row * source_stride + columns, mask=inside, other=0.0).to(tl.float32)
    if branch_weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + branch_eps)
        x *= tl.load(branch_weight + columns, mask=inside, other=0.0)
    if residual is not None:
        x += tl.load(residual + row * residual_stride + columns, mask=inside, other=0.0)
    factor = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    if residual is not None:
        # After the sum, which every warp joins, so no warp can still be reading the old value.
        tl.store(total + at, x.to(total.dtype.element_ty), mask=inside)
    x *= factor * tl.load(weight + columns, mask=inside, other=0.0)
    rounded = x.to(out.dtype.element_ty)
    tl.store(out + at, rounded, mask=inside)
    if values is not None:  # from the rounded row, for the bits that `quantize` would give
        store_quantized(rounded.to(tl.float32), values, scales, WIDTH)


@triton.jit
def _clip_kernel(
    out: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    tokens: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    floor: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, PADDED)
    x = tl.load(source + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    if weight is not None:
        x *= tl.load(weight + columns, mask=inside, other=0.0)
    x *= tl.minimum(limit / (tl.sqrt(tl.sum(x * x, 0)) + 1e-6), 1.0)
    count = tl.load(tokens + 3 * row + 1).to(tl.float32) + 1
    x *= 1 + alpha * tl.log(tl.maximum(count / floor, 1.0))
    tl.store(out + row * (HEADS * SIZE) + columns, x.to(out.dtype.element_ty), mask=inside)
