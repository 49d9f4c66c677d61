"""Hands weights in our quantized layouts to the native packer, which reads them where they lie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends import quantized
from headrace.engine.backends.batch import Floats
from headrace.engine.backends.cpu import _native
from headrace.engine.backends.quantized import Bits, Fp8Weight, IntegerWeight, Scales, Weight

_BLOCK = 32  # inputs that the kernels take at once; half as many in six bits

_Bits = tuple[NDArray[np.uint8], int, int]  # [N, blocks, bytes], width, run
_Scales = tuple[NDArray[Any], NDArray[np.int8] | None]  # values, levels


@dataclass(frozen=True)
class Part:
    """Rows in one layout, as `SlabPart` in slab_weights.h."""

    code: _native.Code
    columns: int
    codes: _Bits
    first_input: int = 0
    high: _Bits | None = None
    group: int = 1
    span: int = 1
    halves: bool = False
    scales: _Scales | None = None
    mins: _Scales | None = None
    zero: int = 0
    zeros: NDArray[np.uint8] | None = None


def pack_slabs(
    machine: _native.Machine,
    linears: Sequence[tuple[Sequence[Weight], Floats]],
    epilogue: _native.Epilogue,
    dtype: torch.dtype,
    *,
    round_activations: bool,
) -> list[_native.Weights]:
    """Each linear is one weight, or gate and up, and its bias. Unquantized rows take `dtype`.

    All get one kernel and one size of operand, as a layer's experts need.
    """
    described = [_describe(weights, dtype) for weights, _ in linears]
    codes = {part.code for stacks, _ in described for stack in stacks for part in stack}
    floats = {_native.Code.fp8, _native.Code.bfloat16, _native.Code.float32}
    integers = round_activations and not codes & floats
    format = _native.Format.integer_slabs if integers else _native.Format.widened_slabs
    longest = max(len(order) for _, order in described)
    packed = []
    for (stacks, order), (weights, bias) in zip(described, linears, strict=True):
        inputs = weights[0].shape[1]
        if any(weight.shape != weights[0].shape for weight in weights):
            raise ValueError("gate and up must have one shape")
        order = F.pad(order, (0, longest - len(order)), value=-1)
        in_turn = torch.equal(order, _padded(torch.arange(inputs)))
        places = (order[:0] if in_turn else order).int().numpy()
        packed.append(_native.pack_slabs(machine, format, stacks, inputs, places, bias, epilogue))
    return packed


def _describe(weights: Sequence[Weight], dtype: torch.dtype) -> tuple[list[list[Part]], Tensor]:
    """The parts of each weight, and the operand's inputs: a row once for each order of them."""
    orders: list[Tensor] = []

    def place(part: quantized.Part) -> Part:
        if isinstance(part, Tensor):
            part = part.detach().to(dtype)
        elif _code(part) is None:
            part = part.dequantize()
        order = part.order if isinstance(part, IntegerWeight) else None
        order = _padded(torch.arange(part.shape[1]) if order is None else order)
        number = next((i for i, seen in enumerate(orders) if torch.equal(seen, order)), len(orders))
        if number == len(orders):
            orders.append(order)
        return replace(_part(part), first_input=sum(map(len, orders[:number])))

    stacks = [[place(part) for part in quantized.parts_of(weight)] for weight in weights]
    return stacks, torch.cat(orders)


def _padded(order: Tensor) -> Tensor:
    return F.pad(order, (0, -len(order) % _BLOCK), value=-1)


def _code(weight: IntegerWeight | Fp8Weight) -> _native.Code | None:
    """None if its groups are too fine for any, as after a cut at an odd column."""
    if isinstance(weight, Fp8Weight):
        fits = weight.scales.span % _BLOCK == 0 or weight.scales.span >= weight.shape[1]
        return _native.Code.fp8 if fits else None
    if weight.group % _BLOCK == 0 or weight.group >= weight.stored_columns:
        return _native.Code[f"bits{weight.bits}"]
    return _native.Code.bits6 if weight.group % (_BLOCK // 2) == 0 and weight.bits <= 6 else None


def _part(part: quantized.Part) -> Part:
    if isinstance(part, Tensor):
        code = _native.Code.float32 if part.dtype == torch.float32 else _native.Code.bfloat16
        return Part(code, part.shape[1], _bits(Bits(part.contiguous().view(torch.uint8), 8)))
    if isinstance(part, Fp8Weight):
        codes, span = Bits(part.values.view(torch.uint8), 8), part.scales.span
        halves = part.scales.values.dtype == torch.float16
        scaling: dict[str, Any] = {"group": span, "span": span, "halves": halves}
        own = _scales(part.scales)
        return Part(_native.Code.fp8, part.shape[1], _bits(codes), scales=own, **scaling)
    scales, mins, zeros, kept = part.scales, part.mins, part.zeros, _code(part)
    if mins and _storage(mins) != _storage(scales):
        scales, mins = (
            Scales(own.widen(part.group, part.stored_columns), part.group) for own in (scales, mins)
        )
    assert kept is not None
    return Part(
        kept,
        part.stored_columns,
        _bits(part.codes),
        high=_bits(part.high) if part.high else None,
        group=part.group,
        span=scales.span,
        halves=scales.values.dtype == torch.float16,
        scales=_scales(scales),
        mins=_scales(mins) if mins else None,
        zero=zeros if isinstance(zeros, int) else 0,
        zeros=None if isinstance(zeros, int) else zeros.numpy(),
    )


def _storage(scales: Scales) -> tuple[object, ...]:
    return scales.values.dtype, scales.span, scales.levels is None


def _bits(bits: Bits) -> _Bits:
    data = bits.data if bits.data.stride(-1) == 1 else bits.data.contiguous()
    return (data if data.dim() == 3 else data[:, None]).numpy(), bits.width, bits.run


def _scales(scales: Scales) -> _Scales:
    values = scales.values if scales.values.dtype == torch.float16 else scales.values.float()
    return values.numpy(), None if scales.levels is None else scales.levels.numpy()
