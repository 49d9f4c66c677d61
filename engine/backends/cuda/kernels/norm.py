# mypy: disable-error-code="untyped-decorator"
"""RMS norm, alone or fused with the add to the residual stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.fp8 import Quantized, store_quantized
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.layers import Norm


def rms_norm(
    x: Tensor,
    norm: Norm,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    branch_norm: Norm | None = None,
    quantized: Quantized | None = None,
) -> Tensor:
    """norm(x); or, given a `residual`, add branch_norm(x) to it and return norm(residual).

    `quantized` is filled with the result as well.
    """
    width = x.shape[-1]
    if residual is not None and (residual.shape != x.shape or not residual.is_contiguous()):
        raise ValueError("the residual must be contiguous and have the shape of its branch")
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    padded = triton.next_power_of_2(width)
    launch(
        _norm_kernel,
        (x.numel() // width,),
        x.contiguous(),
        out,
        residual,
        norm.weight.contiguous(),
        norm.eps,
        branch_norm.weight.contiguous() if branch_norm else None,
        branch_norm.eps if branch_norm else 0.0,
        *(quantized or (None, None)),
        WIDTH=width,
        PADDED=padded,
        num_warps=min(16, max(1, padded // 512)),
    )
    return out


@triton.jit
def _norm_kernel(
    source: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    branch_weight: tl.tensor,
    branch_eps: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    if branch_weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + branch_eps)
        x *= tl.load(branch_weight + columns, mask=inside, other=0.0)
    if residual is not None:
        x += tl.load(residual + at, mask=inside, other=0.0)
    factor = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    if residual is not None:
        # After the sum, which every warp joins, so no warp can still be reading the old value.
        tl.store(residual + at, x, mask=inside)
    x *= factor * tl.load(weight + columns, mask=inside, other=0.0)
    rounded = x.to(out.dtype.element_ty)
    tl.store(out + at, rounded, mask=inside)
    if values is not None:  # from the rounded row, for the bits that `quantize` would give
        store_quantized(rounded.to(tl.float32), values, scales, WIDTH)
