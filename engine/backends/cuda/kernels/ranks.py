# mypy: disable-error-code="untyped-decorator"
"""Adds up what the ranks of tensor parallelism have exchanged."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch

_BLOCK = 1024


def add_in_order(parts: Tensor) -> Tensor:
    """From contiguous [ranks, ...] to their sum, which is taken in float32 from the first on."""
    out = parts.new_empty(parts.shape[1:])
    grid = (triton.cdiv(out.numel(), _BLOCK),)
    launch(_add_ranks_kernel, grid, out, parts, out.numel(), RANKS=len(parts), BLOCK=_BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _add_ranks_kernel(
    out: tl.tensor, parts: tl.tensor, count: tl.tensor, RANKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(parts + at, mask=at < count).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        parts += count
        total += tl.load(parts + at, mask=at < count).to(tl.float32)
    tl.store(out + at, total.to(out.dtype.element_ty), mask=at < count)
