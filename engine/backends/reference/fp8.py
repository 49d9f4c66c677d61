"""What FP8 means, in plain torch: the oracle for the CUDA kernels, and their fallback."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.engine.backends.layers import Linear
from headrace.engine.backends.quantized import Fp8Weight, Scales, Weight
from headrace.engine.backends.reference.backend import (
    DenseLinear,
    QuantizedLinear,
    ReferenceBackend,
)
from headrace.engine.options import EngineOptions

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALED_BLOCK = 128  # inputs that share a scale in the checkpoints of Qwen and DeepSeek
LEAST_PEAK = 1e-20  # keeps the scale of a row of zeros above 0


@dataclass(eq=False, kw_only=True)
class Fp8Linear(DenseLinear):
    scales: Tensor  # float32: [N], or [blocks, N] with one for each block of a row


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[R, K] to FP8 [R, K] and float32 scales [R], which take each row's peak to `FP8_MAX`."""
    x = x.float()
    scales = x.abs().amax(dim=-1).clamp(min=LEAST_PEAK) / FP8_MAX
    return (x / scales[..., None]).to(FP8), scales


def stored_rows(weight: Weight) -> tuple[Tensor, Tensor] | None:
    """What `quantize_rows` returns, if the weight is stored so, or with scales [K / 128, R]."""
    if not isinstance(weight, Fp8Weight):
        return None
    scales = weight.scales.values.float()
    if scales.shape[1] == 1:
        return weight.values, scales[:, 0]
    return (weight.values, scales.T) if weight.scales.span == SCALED_BLOCK else None


def cache_dtype(dtype: torch.dtype, options: EngineOptions) -> torch.dtype:
    """An FP8 cache has no scales: its values keep four significant bits from 1/64 to 448."""
    return FP8 if options.kv_cache_dtype == "fp8" else dtype


class Fp8ReferenceBackend(ReferenceBackend):
    """The reference backend, with whichever of FP8 matmuls and an FP8 cache `options` ask for."""

    def __init__(self, device: torch.device, dtype: torch.dtype, options: EngineOptions) -> None:
        super().__init__(device, dtype)
        self.cache_dtype = cache_dtype(dtype, options)
        self._quantizes = options.quantization == "fp8"

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        dense = super().pack(weight, bias)
        if lookup or not self._quantizes:
            return dense
        assert isinstance(dense, DenseLinear | QuantizedLinear)
        own = dense.weight
        if (rows := quantize_rows(own) if isinstance(own, Tensor) else stored_rows(own)) is None:
            return dense
        return Fp8Linear(dense.inputs, dense.outputs, rows[0], dense.bias, scales=rows[1])

    def _multiply(self, x: Tensor, weight: Linear) -> Tensor:
        if not isinstance(weight, Fp8Linear):
            return super()._multiply(x, weight)
        values, scales = quantize_rows(x)
        matrix, scales = weight.weight, scales[..., None]
        if weight.scales.ndim == 1:
            scales = scales * weight.scales
        else:
            matrix = Fp8Weight(matrix, Scales(weight.scales.T, SCALED_BLOCK)).dequantize()
        unscaled = DenseLinear(weight.inputs, weight.outputs, matrix, None)
        y = super()._multiply(values, unscaled) * scales
        return y if weight.bias is None else y + weight.bias
