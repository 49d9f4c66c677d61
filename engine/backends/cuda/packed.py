"""Takes quantized weights to the device, in the planes that the kernels read."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.codebooks import Codebook, Grid
from headrace.engine.backends.cuda.kernels.dequantize import BLOCK, Planes
from headrace.engine.backends.cuda.kernels.packed import PackedLinear, PackedPart
from headrace.engine.backends.layers import Activation
from headrace.engine.backends.quantized import (
    Bits,
    Fp8Weight,
    GridCodes,
    IntegerWeight,
    MixedWeight,
    Part,
    Weight,
    concat,
    parts_of,
)

_ROWS_AT_ONCE = 4096  # that are unpacked to a byte for each field, to be put in order
_TABLES = ("codebook", "grid")  # the planes that serve all rows


class UnevenError(Exception):
    """One launch reads all of a layer's experts, so they must be alike."""


def to_planes(part: Part, device: torch.device, dtype: torch.dtype) -> Planes:
    """`dtype` is for a part that is not quantized."""
    if isinstance(part, Tensor):
        floats = part.detach().to(device, dtype)
        return _Builder(floats.shape[1], 0).planes(floats, 8)
    part = part.to(device)
    if isinstance(part, Fp8Weight):
        own = _Builder(part.shape[1], part.scales.span)
        planes = own.planes(part.values.view(torch.uint8), 8, part.scales.span)
        return planes._replace(
            scales=own.shared(part.scales.values, part.scales.span), FP8=tl.constexpr(True)
        )
    return _integer_planes(part)


def _integer_planes(weight: IntegerWeight) -> Planes:
    scales, mins, high, zeros = weight.scales, weight.mins, weight.high, weight.zeros
    if weight.order is not None:  # one span, whichever groups share a scale: experts must be alike
        values = scales.values.repeat_interleave(scales.span // weight.group, dim=1)
        scales = replace(scales, values=values, span=weight.group)
    is_plain = mins is None and scales.levels is None
    own = _Builder(weight.stored_columns, weight.group, by_group=not is_plain)
    if isinstance(weight.codes, GridCodes):
        planes = _grid_planes(weight.codes, own, scales.span)
    else:
        planes = own.planes(_in_order(weight.codes), weight.codes.width, scales.span)
    levels = scales.levels
    planes = planes._replace(
        scales=own.shared(scales.values, scales.span),
        levels=own.levels(levels),
        LEVEL_BITS=tl.constexpr(levels.width if isinstance(levels, Bits) else 8),
        FP8_LEVELS=tl.constexpr(isinstance(levels, Tensor) and levels.is_floating_point()),
        LEVEL_OFFSET=tl.constexpr(scales.level_offset),
    )
    if weight.codebook:
        planes = planes._replace(codebook=_table(weight.codebook, planes.codes.device))
    if isinstance(zeros, int):
        planes = planes._replace(ZERO=tl.constexpr(zeros))
    else:
        planes = planes._replace(zeros=own.shared(zeros))
    if high:
        fields = _fit(_in_order(high), own.columns * high.width // 8)
        planes = planes._replace(high=fields, HIGH=tl.constexpr(high.width))
    if mins:
        planes = planes._replace(
            mins=own.shared(mins.values, mins.span),
            min_levels=own.levels(mins.levels),
            MIN_SPAN=tl.constexpr(mins.span),
        )
    if weight.order is not None:
        planes = planes._replace(order=_fit(weight.order.int()[None], own.columns, -1))
    return planes


def _grid_planes(codes: GridCodes, own: "_Builder", span: int) -> Planes:
    size = codes.grid.size
    planes = own.planes(codes.data, 8 // size, span)._replace(
        grid=_table(codes.grid, codes.data.device),
        signs=_fit(codes.signs, own.columns // 8),
        ENTRY=tl.constexpr(size),
    )
    if codes.high is None:
        return planes
    high = _fit(codes.high, own.columns // codes.UNIT)
    return planes._replace(high=high, HIGH=tl.constexpr(8 * size // codes.UNIT))


@cache
def _table(table: Codebook | Grid, device: torch.device) -> Tensor:
    """The one copy of it on this device."""
    if isinstance(table, Codebook):
        return torch.tensor(table.values, dtype=torch.float32, device=device)
    nibbles = table.entries.int() << 4 * torch.arange(table.size)
    return nibbles.sum(dim=1).to(device, torch.int32)


class _Builder:
    """Pads planes to whole blocks. A group that covers the row needs no padding, and is 0."""

    def __init__(self, columns: int, group: int, *, by_group: bool = False) -> None:
        self.columns = columns + -columns % BLOCK.value
        self._group = group if by_group or group < columns else 0

    def planes(self, codes: Tensor, bits: int, span: int = 0) -> Planes:
        group = self._group
        step = math.gcd(group, BLOCK.value)
        fixed = (bits, 0, False, 0, group, step, group and span, 0, 0, 8, False, 0)
        absent = (None,) * 10
        blocks = self.columns // BLOCK.value
        return Planes._make(
            (_fit(codes, self.columns * bits // 8), *absent, blocks, *map(tl.constexpr, fixed))
        )

    def shared(self, values: Tensor | None, span: int | None = None) -> Tensor | None:
        if values is None:
            return None
        return _fit(values, math.ceil(self.columns / (span or self._group)) if self._group else 1)

    def levels(self, levels: Tensor | Bits | None) -> Tensor | None:
        if isinstance(levels, Bits):
            return self.shared(levels.data, self._group * 8 // levels.width)
        if levels is not None and levels.is_floating_point():
            levels = levels.view(torch.uint8)
        return self.shared(levels)


def _in_order(bits: Bits) -> Tensor:
    if bits.run == 1 or bits.width == 8:
        return bits.data.flatten(1)
    slices = (Bits(data, bits.width, bits.run) for data in bits.data.split(_ROWS_AT_ONCE))
    return torch.cat([Bits.of(own.unpack(), bits.width).data for own in slices])


def _fit(plane: Tensor, width: int, padding: int = 0) -> Tensor:
    """A copy, cut or padded."""
    return F.pad(plane, (0, width - plane.shape[1]), value=padding).contiguous()


def pack_linear(
    weights: Sequence[Weight],
    bias: Tensor | None,
    activation: Activation | None,
    device: torch.device,
    dtype: torch.dtype,
    *,
    alternate: bool,
) -> PackedLinear:
    """One weight, or a gate and an up, whose outputs follow each other or `alternate`."""
    outputs, inputs = weights[0].shape
    whole = concat([weight.to(device) for weight in weights])
    runs = [(whole, 0, 1)]
    if alternate:
        turns = torch.arange(2 * outputs, device=device).view(2, -1).T.flatten()
        bias = None if bias is None else bias.to(device)[turns]
        alike = not isinstance(whole, MixedWeight)
        runs = [(whole[turns], 0, 1)] if alike else [(weights[0], 0, 2), (weights[1], 1, 2)]
    parts = []
    for weight, first, step in runs:
        for part in parts_of(weight):
            planes = to_planes(part, device, dtype)
            sources = None if planes.order is None else planes.order[0] % (inputs + 1)
            parts.append(PackedPart(planes._replace(order=None), first, step, sources))
            first += len(part) * step
    kinds = "+".join(part.planes.kind for part in parts)
    bias = None if bias is None else bias.to(device, torch.float32, copy=True)
    name = f"{len(whole)}x{inputs} {kinds}"
    layouts = hash(tuple((p.planes.layout, p.planes.blocks, p.first, p.step) for p in parts))
    return PackedLinear(inputs, outputs, name, layouts, tuple(parts), bias, activation)


def stack_planes(weights: Sequence[Weight], device: torch.device, dtype: torch.dtype) -> Planes:
    """One matrix of every expert, one above the other."""
    each = [to_planes(part, device, dtype) for weight in weights for part in parts_of(weight)]
    if any(own.order is not None for own in each):
        # An expert that calibration never reached is left in order.
        plain = torch.arange(weights[0].shape[1], dtype=torch.int32, device=device)[None]
        each = [own._replace(order=plain) if own.order is None else own for own in each]
    layouts = {(own.layout, id(own.codebook), id(own.grid)) for own in each}
    if len(each) > len(weights) or len(layouts) > 1:
        raise UnevenError("the experts of a layer are not all in one layout")
    # A rank's share of act-order groups is padded, in each expert to another length.
    longest = max(each, key=lambda own: own.blocks)

    def stack(name: str, like: Tensor) -> Tensor:
        if name in _TABLES:
            return like
        width, padding = (
            (longest.blocks * BLOCK.value, -1) if name == "order" else (like.shape[1], 0)
        )
        return torch.cat([_fit(getattr(own, name), width, padding) for own in each])

    fields = longest._asdict().items()
    return Planes._make(stack(name, x) if isinstance(x, Tensor) else x for name, x in fields)
