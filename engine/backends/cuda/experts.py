"""A layer's router and experts on the device, stacked so that one launch reaches them all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.cuda.kernels.dequantize import Planes
from headrace.engine.backends.cuda.kernels.experts import StackedLinear
from headrace.engine.backends.cuda.packed import stack_planes
from headrace.engine.backends.layers import Activation, Expert, PackedExperts, PackedRouter, Router
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.backends.reference.backend import DenseLinear, dense_router
from headrace.engine.backends.reference.fp8 import FP8, quantize_rows

_WeightAndScales = tuple[Tensor | tuple[Planes, ...], Tensor | None]


@dataclass(eq=False)
class DeviceRouter(PackedRouter):
    logits: DenseLinear
    rule: Router  # with its tensors on the device

    @classmethod
    def of(cls, router: Router, device: torch.device, dtype: torch.dtype) -> "DeviceRouter":
        logits = dense_router(router, device, dtype)
        bias, scales = (
            None if own is None else own.to(device, torch.float32, copy=True).contiguous()
            for own in (router.choice_bias, router.scales)
        )
        rule = replace(
            router, weight=logits.weight, bias=logits.bias, choice_bias=bias, scales=scales
        )
        return cls(logits.outputs, router.chosen, logits, rule)


@dataclass(eq=False)
class StackedExperts(PackedExperts):
    device: torch.device
    gate_up: StackedLinear
    down: StackedLinear

    @property
    def is_packed(self) -> bool:
        """In one of the layouts of `quantized.py`."""
        return not isinstance(self.down.weight, Tensor)

    @cached_property
    def name(self) -> str:
        """Under which its tiles are saved."""
        weights, gate_up = (self.gate_up.weight, self.down.weight), self.gate_up
        kinds = (
            str(w.dtype).removeprefix("torch.") if isinstance(w, Tensor) else w[0].kind
            for w in weights
        )
        shape = f"{gate_up.outputs}x{gate_up.inputs}" + " ungated" * (not gate_up.gated)
        return f"{self.count} experts {shape} {'+'.join(dict.fromkeys(kinds))}"


def stack_experts(
    experts: Sequence[Expert],
    activation: Activation,
    device: torch.device,
    dtype: torch.dtype,
    *,
    fp8: bool,
) -> StackedExperts:
    """Quantized weights are widened. With `fp8` only the weights are quantized, since experts are
    bound by reading them.
    """

    def stack(parts: list[list[Weight]]) -> tuple[Tensor, Tensor | None]:
        first = parts[0][0]
        kept = torch.uint8 if mxfp4.is_packed(first) else FP8 if fp8 else dtype
        shape = (len(parts), len(parts[0]) * len(first), *first.shape[1:])
        weight = torch.empty(shape, dtype=kept, device=device)
        scales = torch.empty(shape[:2], device=device) if kept == FP8 else None
        for number, own in enumerate(parts):
            rows = torch.cat([dequantize(part.to(device)) for part in own])
            if scales is not None:
                rows, scales[number] = quantize_rows(rows)
            weight[number] = rows
        if kept == torch.uint8:  # apart, so that the codes can be loaded 16 bytes at a time
            return weight[..., :-1].contiguous().flatten(2), weight[..., -1].contiguous()
        return weight, scales

    each = [matrices(expert) for expert in experts]
    gate_up, down = stack([own[:-1] for own in each]), stack([own[-1:] for own in each])
    return _assemble(experts, activation, device, gate_up, down)


def stack_packed_experts(
    experts: Sequence[Expert],
    activation: Activation,
    device: torch.device,
    dtype: torch.dtype,
) -> StackedExperts:
    """Raises `UnevenError` unless each of the matrices has one layout in all of them."""
    *gate_up, down = (
        stack_planes(own, device, dtype) for own in zip(*map(matrices, experts), strict=True)
    )
    return _assemble(experts, activation, device, (tuple(gate_up), None), ((down,), None))


def matrices(expert: Expert) -> list[Weight]:
    """Its gate, if it has one, and then up and down."""
    return [own for own in (expert.gate, expert.up, expert.down) if own is not None]


def _assemble(
    experts: Sequence[Expert],
    activation: Activation,
    device: torch.device,
    gate_up: _WeightAndScales,
    down: _WeightAndScales,
) -> StackedExperts:
    def stack(biases: list[Tensor | None]) -> Tensor | None:
        present = [bias for bias in biases if bias is not None]
        return torch.stack(present).to(device, torch.float32) if present else None

    inner, hidden = mxfp4.shape_of(experts[0].up)
    first, second = stack([e.gate_up_bias for e in experts]), stack([e.down_bias for e in experts])
    return StackedExperts(
        len(experts),
        device,
        StackedLinear(hidden, inner, *gate_up, first, activation, experts[0].gate is not None),
        StackedLinear(inner, hidden, *down, second),
    )
