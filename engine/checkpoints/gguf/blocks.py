"""GGUF's blocks in our layouts. The codes stay where they are in the file, as strided views."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.quantized import Bits, IntegerWeight, Scales, Weight
from headrace.engine.checkpoints.gguf.container import Bytes

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

_BLOCK, _SUPERBLOCK = 32, 256

# Each reader takes uint8 [N, blocks, bytes of a block].


def _halves(field: Tensor) -> Tensor:
    """Float16 [N, blocks], from each block's two bytes."""
    return field.view(torch.float16).squeeze(2).contiguous()


def _q8_0(blocks: Tensor) -> IntegerWeight:
    d, codes = blocks.split([2, 32], 2)
    scales = Scales(_halves(d), _BLOCK)
    return IntegerWeight(blocks.shape[1] * _BLOCK, _BLOCK, Bits(codes ^ 0x80, 8), scales, 128)


def _small_blocks(bits: int, *, offset: bool) -> Callable[[Tensor], IntegerWeight]:
    """Q4_0 and Q5_0 are centred on a code. Q4_1 and Q5_1 add an offset instead."""

    def read(blocks: Tensor) -> IntegerWeight:
        d, m, high, low = blocks.split([2, 2 * offset, 4 * (bits - 4), 16], 2)
        return IntegerWeight(
            blocks.shape[1] * _BLOCK,
            _BLOCK,
            Bits(low, 4, 16),
            Scales(_halves(d), _BLOCK),
            zeros=0 if offset else 1 << bits - 1,
            high=Bits(high, 1) if bits > 4 else None,
            mins=Scales(-_halves(m), _BLOCK) if offset else None,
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
            Scales(_halves(d), _SUPERBLOCK, scales),
            high=Bits(high, 1, 32) if bits > 4 else None,
            mins=Scales(_halves(dmin), _SUPERBLOCK, mins),
        )

    return read


def _q6_k(blocks: Tensor) -> IntegerWeight:
    low, high, levels, d = blocks.split([128, 64, 16, 2], 2)
    scales = Scales(_halves(d), _SUPERBLOCK, levels.view(torch.int8).flatten(1))
    inputs = blocks.shape[1] * _SUPERBLOCK
    return IntegerWeight(inputs, 16, Bits(low, 4, 64), scales, 32, Bits(high, 2, 32))


def _mxfp4(blocks: Tensor) -> Tensor:
    """A byte holds the codes i and i + 16 here, and 2i and 2i + 1 in our layout."""
    exponents, even, odd = blocks[..., 0], blocks[..., 1::2], blocks[..., 2::2]
    codes = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 0xF0], 2)
    return mxfp4.join(codes, exponents)


PACKED: dict[Type, Callable[[Tensor], Weight]] = {
    Type.Q4_0: _small_blocks(4, offset=False),
    Type.Q4_1: _small_blocks(4, offset=True),
    Type.Q5_0: _small_blocks(5, offset=False),
    Type.Q5_1: _small_blocks(5, offset=True),
    Type.Q8_0: _q8_0,
    Type.Q4_K: _superblocks(4),
    Type.Q5_K: _superblocks(5),
    Type.Q6_K: _q6_k,
    Type.MXFP4: _mxfp4,  # which only experts can have
}


def keep_packed(rows: Bytes, kind: Type) -> Weight:
    """From [N, bytes of a row]."""
    return PACKED[kind](torch.from_numpy(rows).unflatten(1, (-1, GGML_QUANT_SIZES[kind][1])))


def widen(rows: Bytes, kind: Type) -> Tensor:
    """[N, K], in the file's own float type or else in float32."""
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    return torch.from_numpy(quants.dequantize(rows, kind))


@cache
def is_readable(kind: Type) -> bool:
    try:
        widen(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
