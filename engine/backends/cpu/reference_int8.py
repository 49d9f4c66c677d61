"""What `--quantization int8` means, in plain torch: the oracle for the native kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.layers import Linear
from headrace.engine.backends.quantized import Weight
from headrace.engine.backends.reference.backend import DenseLinear, ReferenceBackend

GROUP = 32  # activations that share one scale


@dataclass(eq=False, kw_only=True)
class Int8Linear(DenseLinear):
    scales: Tensor  # [N, 1]; `weight` holds the levels


class Int8ReferenceBackend(ReferenceBackend):
    """Weights have one scale for each output, activations one for each group of one token."""

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        if not isinstance(weight, Tensor):
            return super().pack(weight, bias)
        outputs, inputs = weight.shape
        levels, scales = _quantize(weight.to(self.device, torch.float32))
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return Int8Linear(inputs, outputs, levels.to(torch.int8), bias, scales=scales)

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        if not isinstance(table, Int8Linear):
            return super().embed(table, token_ids, scale)
        return table.weight[token_ids] * table.scales[token_ids] * scale

    def _multiply(self, x: Tensor, weight: Linear) -> Tensor:
        if not isinstance(weight, Int8Linear):  # a router, or a weight that came quantized
            return super()._multiply(x, weight)
        groups = F.pad(x.float(), (0, -weight.inputs % GROUP)).unflatten(-1, (-1, GROUP))
        levels, scales = _quantize(groups)
        rounded = (levels * scales).flatten(-2)[..., : weight.inputs]
        y = F.linear(rounded, weight.weight.float()) * weight.scales.T
        return y if weight.bias is None else y + weight.bias


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and the scale of each run along the last dimension."""
    largest = x.abs().amax(dim=-1, keepdim=True)
    inverse = torch.full_like(largest, 127) / largest.clamp(min=1e-30)
    return (x * inverse).round(), largest / 127
