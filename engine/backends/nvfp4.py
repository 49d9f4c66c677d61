"""NVFP4: 4-bit floats (E2M1), with an FP8 scale (E4M3) for each 16 and one for the tensor."""

import torch
from torch import Tensor

from headrace.engine.backends.codebooks import Codebook
from headrace.engine.backends.quantized import Bits, IntegerWeight, Scales

GROUP = 16

_E2M1 = Codebook.signed((0, 0.5, 1, 1.5, 2, 3, 4, 6))


def nvfp4_weight(codes: Bits, levels: Tensor, scale: Tensor | float = 1.0) -> IntegerWeight:
    """`levels` is float8_e4m3fn [N, K / 16]. `scale` multiplies: one for all rows, or [N, 1]."""
    inputs = levels.shape[1] * GROUP
    scales = Scales(torch.ones(len(levels), 1, dtype=torch.float32) * scale, inputs, levels)
    return IntegerWeight(inputs, GROUP, codes, scales, codebook=_E2M1)
