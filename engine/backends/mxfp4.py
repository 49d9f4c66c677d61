"""MXFP4, the format of gpt-oss's experts: 32 4-bit floats (E2M1) share one power of two.

A packed matrix is uint8 [N, K / 32, 17]. A block is 16 bytes of codes, the low half of a byte
first, and then its exponent, with a bias of 127.
"""

import torch
from torch import Tensor

from headrace.engine.backends.quantized import Weight, dequantize

BLOCK = 32
BLOCK_BYTES = BLOCK // 2 + 1

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def is_packed(weight: Weight) -> bool:
    return isinstance(weight, Tensor) and weight.dtype == torch.uint8


def shape_of(weight: Weight) -> tuple[int, int]:
    """The outputs and the inputs of a weight, packed or not."""
    return len(weight), weight.shape[1] * (BLOCK if is_packed(weight) else 1)


def join(codes: Tensor, exponents: Tensor) -> Tensor:
    """From [N, K / 32, 16] and [N, K / 32], as checkpoints keep them."""
    return torch.cat([codes, exponents[..., None]], dim=-1)


def widen(weight: Weight) -> Tensor:
    """Float32 [N, K], from a packed matrix or any other."""
    weight = dequantize(weight)
    if not is_packed(weight):
        return weight.float()
    values = torch.tensor([*_MAGNITUDES, *(-m for m in _MAGNITUDES)], device=weight.device)
    pairs, exponents = weight[..., :-1].int(), weight[..., -1:].float()
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    return (values[codes] * torch.exp2(exponents - 127)).flatten(-2)
