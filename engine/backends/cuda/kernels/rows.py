"""Prepares activations for the kernels, which take a pointer and the stride between rows.

Triton compiles a kernel for the alignment of both, and the order of a `tl.sum` can follow. So
neither may depend on the number of rows, as they would after `contiguous()`, which copies a view
of several rows and leaves a view of one alone.
"""

import torch
from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """[..., N] as [rows, N], each row contiguous. A view of columns is not copied."""
    if x.ndim != 2:
        x = x.reshape(-1, x.shape[-1])
    if x.stride(1) != 1:
        return _copy(x, x.dtype)
    if len(x) == 1 and x.stride(0) < x.shape[1]:  # torch gives a lone row any stride
        return x.as_strided(x.shape, (x.shape[1], 1))
    return x


def strided(*tensors: Tensor) -> list[Tensor | int]:
    """As a kernel's arguments: each as rows, and then the stride between those."""
    return [argument for x in map(as_rows, tensors) for argument in (x, x.stride(0))]


def aligned_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows of this type, aligned like the fresh ones that start-up compiled every tile for."""
    x = as_rows(x)
    is_aligned = x.data_ptr() % 16 == 0 and (x.stride(0) - x.shape[1]) % 16 == 0
    return x if is_aligned and x.dtype == dtype else _copy(x, dtype)


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype).copy_(x)
