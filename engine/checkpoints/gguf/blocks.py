"""GGUF's blocks in our layouts. The codes stay where they are in the file, as strided views."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.codebooks import Codebook
from headrace.engine.backends.nvfp4 import nvfp4_weight
from headrace.engine.backends.quantized import (
    Bits,
    Fp8Weight,
    IntegerWeight,
    Scales,
    Weight,
    dequantize,
)
from headrace.engine.checkpoints.gguf import grids
from headrace.engine.checkpoints.gguf.container import Bytes
from headrace.engine.checkpoints.gguf.grids import halves
from headrace.engine.checkpoints.gguf.tensor_types import BLOCK_SIZES, NewerType, TensorType

FLOATS: dict[TensorType, torch.dtype] = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
}

_BLOCK, _SUPERBLOCK = 32, 256
_IQ4 = Codebook(quants.IQ4_NL.kvalues)

# Each reader takes uint8 [N, blocks, bytes of a block].


def _q8_0(blocks: Tensor) -> IntegerWeight:
    d, codes = blocks.split([2, 32], 2)
    scales = Scales(halves(d), _BLOCK)
    return IntegerWeight(blocks.shape[1] * _BLOCK, _BLOCK, Bits(codes ^ 0x80, 8), scales, 128)


def _small_blocks(bits: int, *, offset: bool) -> Callable[[Tensor], IntegerWeight]:
    """Q4_0 and Q5_0 are centred on a code. Q4_1 and Q5_1 add an offset instead."""

    def read(blocks: Tensor) -> IntegerWeight:
        d, m, high, low = blocks.split([2, 2 * offset, 4 * (bits - 4), 16], 2)
        return IntegerWeight(
            blocks.shape[1] * _BLOCK,
            _BLOCK,
            Bits(low, 4, 16),
            Scales(halves(d), _BLOCK),
            zeros=0 if offset else 1 << bits - 1,
            high=Bits(high, 1) if bits > 4 else None,
            mins=Scales(-halves(m), _BLOCK) if offset else None,
        )

    return read


def _levels(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums of six bits, as int8 [N, groups], from three 32-bit words.

    The first two words hold the first four of each, and in their top bits the top of the last
    four, whose nibbles are in the third.
    """
    scales, mins, rest = (word.contiguous() for word in packed.view(torch.int32).unbind(2))

    def join(first: Tensor, nibbles: Tensor) -> Tensor:
        last = nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030
        return torch.stack([first & 0x3F3F3F3F, last], 2).view(torch.int8).flatten(1)

    return join(scales, rest), join(mins, rest >> 4)


def _superblocks(bits: int) -> Callable[[Tensor], IntegerWeight]:
    def read(blocks: Tensor) -> IntegerWeight:
        d, dmin, levels, high, low = blocks.split([2, 2, 12, 32 * (bits - 4), 128], 2)
        scales, mins = _levels(levels)
        return IntegerWeight(
            blocks.shape[1] * _SUPERBLOCK,
            _BLOCK,
            Bits(low, 4, 32),
            Scales(halves(d), _SUPERBLOCK, scales),
            high=Bits(high, 1, 32) if bits > 4 else None,
            mins=Scales(halves(dmin), _SUPERBLOCK, mins),
        )

    return read


def _q6_k(blocks: Tensor) -> IntegerWeight:
    low, high, levels, d = blocks.split([128, 64, 16, 2], 2)
    scales = Scales(halves(d), _SUPERBLOCK, levels.view(torch.int8).flatten(1))
    inputs = blocks.shape[1] * _SUPERBLOCK
    return IntegerWeight(inputs, 16, Bits(low, 4, 64), scales, 32, Bits(high, 2, 32))


def _q2_k(blocks: Tensor) -> IntegerWeight:
    levels, codes, d, dmin = blocks.split([16, 64, 2, 2], 2)
    levels = levels.flatten(1)
    scales = Scales(halves(d), _SUPERBLOCK, Bits.of(levels & 15, 4))
    mins = Scales(halves(dmin), _SUPERBLOCK, Bits.of(levels >> 4, 4))
    return IntegerWeight(blocks.shape[1] * _SUPERBLOCK, 16, Bits(codes, 2, 32), scales, mins=mins)


def _q3_k(blocks: Tensor) -> IntegerWeight:
    high, low, low_levels, high_levels, d = blocks.split([32, 64, 8, 4, 2], 2)
    scales = _six_bit_scales(d, Bits(low_levels, 4, 8), Bits(high_levels, 2, 4))
    inputs = blocks.shape[1] * _SUPERBLOCK
    return IntegerWeight(inputs, 16, Bits(low, 2, 32), scales, 4, Bits(high, 1, 32))


def _iq4_nl(blocks: Tensor) -> IntegerWeight:
    d, codes = blocks.split([2, 16], 2)
    inputs, scales = blocks.shape[1] * _BLOCK, Scales(halves(d), _BLOCK)
    return IntegerWeight(inputs, _BLOCK, Bits(codes, 4, 16), scales, codebook=_IQ4)


def _iq4_xs(blocks: Tensor) -> IntegerWeight:
    d, high_levels, low_levels, codes = blocks.split([2, 2, 4, 128], 2)
    scales = _six_bit_scales(d, Bits(low_levels, 4), Bits(high_levels, 2))
    inputs = blocks.shape[1] * _SUPERBLOCK
    return IntegerWeight(inputs, _BLOCK, Bits(codes, 4, 16), scales, codebook=_IQ4)


def _six_bit_scales(d: Tensor, low: Bits, high: Bits) -> Scales:
    """Their levels are stored with 32 added."""
    levels = (low.unpack() | high.unpack() << 4).view(torch.int8) - 32
    return Scales(halves(d), _SUPERBLOCK, levels)


def _nvfp4(blocks: Tensor) -> IntegerWeight:
    """A group's scale has no sign here, and the code that would be NaN means 0."""
    levels, codes = blocks.split([4, 32], 2)
    levels = levels.flatten(1) & 0x7F
    levels = levels.masked_fill(levels == 0x7F, 0)
    return nvfp4_weight(Bits(codes, 4, 8), levels.view(torch.float8_e4m3fn))


def _fp8(blocks: Tensor) -> Fp8Weight:
    scales = Scales(torch.ones(len(blocks), 1, dtype=torch.float32), blocks.shape[1])
    return Fp8Weight(blocks.flatten(1).view(torch.float8_e4m3fn), scales)


def _mxfp4(blocks: Tensor) -> Tensor:
    """A byte holds the codes i and i + 16 here, and 2i and 2i + 1 in our layout."""
    exponents, even, odd = blocks[..., 0], blocks[..., 1::2], blocks[..., 2::2]
    codes = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 0xF0], 2)
    return mxfp4.join(codes, exponents)


PACKED: dict[TensorType, Callable[[Tensor], Weight]] = {
    Type.Q4_0: _small_blocks(4, offset=False),
    Type.Q4_1: _small_blocks(4, offset=True),
    Type.Q5_0: _small_blocks(5, offset=False),
    Type.Q5_1: _small_blocks(5, offset=True),
    Type.Q8_0: _q8_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _superblocks(4),
    Type.Q5_K: _superblocks(5),
    Type.Q6_K: _q6_k,
    Type.IQ2_XXS: grids.iq2_xxs,
    Type.IQ2_XS: grids.iq2_xs,
    Type.IQ2_S: grids.iq2_s,
    Type.IQ3_XXS: grids.iq3_xxs,
    Type.IQ3_S: grids.iq3_s,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.NVFP4: _nvfp4,
    NewerType.F8_E4M3: _fp8,
    Type.MXFP4: _mxfp4,  # which only experts can have
}


def keep_packed(rows: Bytes, kind: TensorType) -> Weight:
    """From [N, bytes of a row]."""
    return PACKED[kind](torch.from_numpy(rows).unflatten(1, (-1, BLOCK_SIZES[kind][1])))


def scaled(weight: Weight, factor: float) -> Weight:
    """A packed weight times the scale that a file has for its whole tensor."""

    def times(scales: Scales) -> Scales:
        return replace(scales, values=scales.values.float() * factor)

    if isinstance(weight, Fp8Weight):
        return replace(weight, scales=times(weight.scales))
    assert isinstance(weight, IntegerWeight)
    return replace(weight, scales=times(weight.scales), mins=weight.mins and times(weight.mins))


def widen(rows: Bytes, kind: TensorType) -> Tensor:
    """[N, K], in the file's own float type or else in float32."""
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    if isinstance(kind, NewerType):
        return dequantize(keep_packed(rows, kind))
    return torch.from_numpy(quants.dequantize(rows, kind))


@cache
def is_readable(kind: TensorType) -> bool:
    try:
        widen(np.zeros((1, BLOCK_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
