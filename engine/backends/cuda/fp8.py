"""`--quantization fp8`: matmuls on FP8 weights and activations. See reference/fp8.py."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends.cuda.invariant import InvariantBackend
from headrace.engine.backends.cuda.kernels.fp8 import Quantized, quantize
from headrace.engine.backends.cuda.kernels.matmul import TiledLinear
from headrace.engine.backends.cuda.kernels.norm import ResidualAdd, rms_norm
from headrace.engine.backends.layers import Activation, Linear, Norm
from headrace.engine.backends.quantized import Weight, concat
from headrace.engine.backends.reference.fp8 import FP8, quantize_rows, stored_rows

_ROWS_AT_ONCE = 4096  # of a weight, which is widened to float32 to be quantized


class Fp8Backend(InvariantBackend):
    """A norm leaves its result in FP8 too, for the matmul that follows.

    Attention and the gate cannot: a token's scale needs its whole row, of which each of their
    programs sees a part. One more kernel quantizes after those.
    """

    _normed: tuple[Tensor, Quantized] | None = None  # the latest norm's result, in both forms

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        if not lookup and (stored := self._pack_rows(weight, bias)):
            return stored
        packed = super().pack(weight, bias, lookup=lookup)
        return packed if lookup else _quantized(packed)

    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        if all(stored_rows(part) is not None for part in (gate, up)):
            turns = torch.arange(2 * len(gate)).view(2, -1).T.flatten()
            own = None if bias is None else bias[turns]
            if stored := self._pack_rows(concat([gate, up])[turns], own):
                return replace(stored, outputs=len(gate), activation=activation)
        return _quantized(super().pack_gated(gate, up, activation, bias))

    def _pack_rows(self, weight: Weight, bias: Tensor | None) -> TiledLinear | None:
        """This kernel takes FP8 as checkpoints have it, with scales for rows or for blocks."""
        if (rows := stored_rows(weight)) is None:
            return None
        values, scales = (own.to(self.device, copy=True).contiguous() for own in rows)
        outputs, inputs = weight.shape
        return TiledLinear(inputs, outputs, values, self._load_bias(bias), scales=scales)

    def _norm(self, x: Tensor, norm: Norm, add: ResidualAdd | None = None) -> Tensor:
        if norm.groups > 1:  # no program sees a whole row
            return super()._norm(x, norm, add)
        quantized = Quantized.empty_like(x)
        out = rms_norm(x, norm, self.dtype, add, quantized)
        self._normed = out, quantized
        return out

    def _operand(self, x: Tensor, linear: TiledLinear) -> tuple[Tensor, Tensor | None]:
        if linear.scales is None:
            return super()._operand(x, linear)
        normed, self._normed = self._normed, None
        return normed[1] if normed and normed[0] is x else quantize(x)


def _quantized(linear: Linear) -> Linear:
    if not isinstance(linear, TiledLinear):  # a checkpoint's own quantization stays
        return linear
    values = torch.empty_like(linear.weight, dtype=FP8)
    scales = values.new_empty(len(values), dtype=torch.float32)
    for first in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        values[rows], scales[rows] = quantize_rows(linear.weight[rows])
    return replace(linear, weight=values, scales=scales)
