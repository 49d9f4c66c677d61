"""Hands weights in our quantized layouts to the native packer, which reads them where they lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends import quantized
from headrace.engine.backends.batch import Floats
from headrace.engine.backends.codebooks import Codebook, Grid
from headrace.engine.backends.cpu import _native
from headrace.engine.backends.quantized import (
    Bits,
    Fp8Weight,
    GridCodes,
    IntegerWeight,
    Scales,
    Weight,
)

_BLOCK = 32  # inputs that the kernels take at once
_HALF_BLOCK = 16  # the finest group, which only some codes can have

_Bits = tuple[NDArray[np.uint8], int, int]  # [N, blocks, bytes], width, run
_Scales = tuple[NDArray[Any], NDArray[np.uint8] | None]  # values, and the bytes of levels


@dataclass(frozen=True)
class Part:
    """Rows in one layout, as `SlabPart` in slab_part.h."""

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
    zero: float = 0
    zeros: NDArray[np.uint8] | None = None
    level_offset: float = 0
    step: float = 1
    codebook: tuple[NDArray[np.uint8], NDArray[np.uint32]] | None = None  # values, grid
    high_indices: NDArray[np.uint8] | None = None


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
    if weight.codebook or weight.bits < 4:
        return _small_code(weight)
    if _is_whole(weight.group, _BLOCK, weight):
        return _native.Code[f"bits{weight.bits}"]
    return _native.Code.bits6 if weight.group % _HALF_BLOCK == 0 and weight.bits <= 6 else None


def _small_code(weight: IntegerWeight) -> _native.Code | None:
    """Each of these codes has one kind of levels."""
    levels, has_grid = weight.scales.levels, isinstance(weight.codes, GridCodes)
    if isinstance(levels, Bits):  # a byte of them must serve one block
        if weight.group != _HALF_BLOCK or not _is_whole(weight.scales.span, _BLOCK, weight):
            return None
        return _native.Code.grid8 if has_grid else _native.Code.bits2 if weight.bits == 2 else None
    if has_grid:
        return _native.Code.grid4
    if levels is not None and levels.is_floating_point():
        code, least = _native.Code.codebook5, _HALF_BLOCK
    elif weight.codebook:
        code, least = _native.Code.codebook8, _BLOCK
    else:
        code, least = _native.Code.bits3, _HALF_BLOCK
    return code if _is_whole(weight.group, least, weight) else None


def _is_whole(group: int, least: int, weight: IntegerWeight) -> bool:
    return group % least == 0 or group >= weight.stored_columns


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
    grid, high_indices = None, None
    high: _Bits | None
    if isinstance(part.codes, GridCodes):
        grid, high_indices = part.codes.grid, part.codes.high
        low, high = _bits(Bits(part.codes.data, 8)), _bits(Bits(part.codes.signs, 1))
    else:
        low, high = _bits(part.codes), _bits(part.high) if part.high else None
    described = Part(
        kept,
        part.stored_columns,
        low,
        high=high,
        group=part.group,
        span=scales.span,
        halves=scales.values.dtype == torch.float16,
        scales=_scales(scales),
        mins=_scales(mins) if mins else None,
        zero=zeros if isinstance(zeros, int) else 0,
        zeros=None if isinstance(zeros, int) else zeros.numpy(),
        level_offset=scales.level_offset,
        high_indices=None if high_indices is None else high_indices.numpy(),
    )
    return replace(described, **_in_bytes(part.codebook, grid)) if part.codebook else described


@cache
def _in_bytes(codebook: Codebook, grid: Grid | None) -> dict[str, Any]:
    """The fields of a `Part` that give a codebook's values as step * (byte - whole zero)."""
    least, exact = min(codebook.values), [*map(Fraction, codebook.values)]
    parts = math.lcm(*(value.denominator for value in exact))
    step = math.gcd(*(int(value * parts) for value in exact)) / parts
    values = np.array([(value - least) / step for value in codebook.values], np.uint8)
    words = np.zeros(0, np.uint32)
    if grid:  # as `Codebook` in slab.h has it
        entries = F.pad(grid.entries, (0, 8 - grid.size))
        words = (entries[:, :4] | entries[:, 4:] << 2).numpy().view(np.uint32).ravel()
    return {"codebook": (values, words), "step": step, "zero": -least / step}


def _storage(scales: Scales) -> tuple[object, ...]:
    return scales.values.dtype, scales.span, scales.levels is None


def _bits(bits: Bits) -> _Bits:
    data = bits.data if bits.data.stride(-1) == 1 else bits.data.contiguous()
    return (data if data.dim() == 3 else data[:, None]).numpy(), bits.width, bits.run


def _scales(scales: Scales) -> _Scales:
    values = scales.values if scales.values.dtype == torch.float16 else scales.values.float()
    levels = scales.levels.data if isinstance(scales.levels, Bits) else scales.levels
    return values.numpy(), None if levels is None else levels.view(torch.uint8).numpy()
