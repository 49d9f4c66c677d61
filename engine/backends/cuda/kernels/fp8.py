# mypy: disable-error-code="untyped-decorator"
"""Takes activations to FP8, with a scale for each token. `quantize_rows` is the reference."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import as_rows
from headrace.engine.backends.reference.fp8 import FP8, FP8_MAX, LEAST_PEAK

_MAX, _LEAST_PEAK = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_PEAK)


class Quantized(NamedTuple):
    values: Tensor  # FP8 [T, K]
    scales: Tensor  # float32 [T]

    @classmethod
    def empty_like(cls, x: Tensor) -> "Quantized":
        rows = x.numel() // x.shape[-1]
        return cls(
            x.new_empty(rows, x.shape[-1], dtype=FP8), x.new_empty(rows, dtype=torch.float32)
        )


def quantize(x: Tensor) -> Quantized:
    x = as_rows(x)
    out, padded = Quantized.empty_like(x), triton.next_power_of_2(x.shape[-1])
    launch(
        _quantize_kernel,
        (len(out.scales),),
        x,
        x.stride(0),
        *out,
        WIDTH=x.shape[-1],
        PADDED=padded,
        num_warps=min(16, max(1, padded // 512)),
    )
    return out


@triton.jit
def store_quantized(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store this program's row `x`, which is float32 and 0 past `WIDTH`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, x.shape[0])
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 0), _LEAST_PEAK), _MAX)
    tl.store(scales + row, scale)
    scaled = tl.div_rn(x, scale).to(values.dtype.element_ty)
    tl.store(values + row * WIDTH + columns, scaled, mask=columns < WIDTH)


@triton.jit
def _quantize_kernel(
    source: tl.tensor,
    stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    row = source + tl.program_id(0).to(tl.int64) * stride
    x = tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    store_quantized(x, values, scales, WIDTH)
