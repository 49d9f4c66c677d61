"""A layer's experts on the device, stacked so that one launch reaches them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import Activation, Expert, Experts, Router
from headrace.engine.backends.cuda.kernels.experts import StackedLinear
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.backends.reference import DenseLinear, dense_router
from headrace.engine.backends.reference_fp8 import FP8, quantize_rows


@dataclass(eq=False)
class StackedExperts(Experts):
    router: DenseLinear
    gate_up: StackedLinear
    down: StackedLinear


def stack_experts(
    router: Router,
    experts: Sequence[Expert],
    activation: Activation,
    device: torch.device,
    dtype: torch.dtype,
    *,
    fp8: bool,
) -> StackedExperts:
    """With `fp8` only the weights are quantized, since experts are bound by reading them."""

    def stack(
        parts: list[list[Weight]], biases: list[Tensor | None], gate: Activation | None
    ) -> StackedLinear:
        first = parts[0][0]
        kept = torch.uint8 if mxfp4.is_packed(first) else FP8 if fp8 else dtype
        shape = (len(parts), len(parts[0]) * len(first), *first.shape[1:])
        weight = torch.empty(shape, dtype=kept, device=device)
        scales = torch.empty(shape[:2], device=device) if kept == FP8 else None
        for number, own in enumerate(parts):
            rows = torch.cat([dequantize(part) for part in own]).to(device)
            if scales is not None:
                rows, scales[number] = quantize_rows(rows)
            weight[number] = rows
        present = [bias for bias in biases if bias is not None]
        bias = torch.stack(present).to(device, torch.float32) if present else None
        return StackedLinear(weight, scales, bias, gate)

    return StackedExperts(
        router.chosen,
        router.renormalize,
        dense_router(router, device, dtype),
        stack([[e.gate, e.up] for e in experts], [e.gate_up_bias for e in experts], activation),
        stack([[e.down] for e in experts], [e.down_bias for e in experts], None),
    )
