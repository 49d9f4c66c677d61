"""GGUF's IQ2 and IQ3 blocks, in which a run of inputs is an index into a grid, and their signs.

Each reader takes uint8 [N, blocks, bytes of a block]. The grids are the gguf package's.
"""

from functools import cache

import numpy as np
import torch
from gguf import quants
from torch import Tensor

from headrace.engine.backends.codebooks import Codebook, Grid
from headrace.engine.backends.quantized import Bits, GridCodes, IntegerWeight, Scales

_SUPERBLOCK = 256


def iq2_xxs(blocks: Tensor) -> IntegerWeight:
    d, rest = blocks.split([2, 64], 2)
    indices, words = rest.unflatten(2, (8, 2, 4)).unbind(3)
    signs, levels = _signs_and_levels(words)
    return _eights("IQ2_XXS", d, indices, None, signs, levels * 0x11)  # a level serves two groups


def iq2_xs(blocks: Tensor) -> IntegerWeight:
    """Sixteen bits hold an index of nine and seven signs."""
    d, pairs, levels = blocks.split([2, 64, 8], 2)
    indices, rest = pairs[..., ::2], pairs[..., 1::2].flatten(1)
    high = Bits.of(rest & 1, 2).data
    return _eights("IQ2_XS", d, indices, high, _with_eighth_sign(rest >> 1), levels)


def iq2_s(blocks: Tensor) -> IntegerWeight:
    d, indices, signs, high, levels = blocks.split([2, 32, 32, 8, 8], 2)
    return _eights("IQ2_S", d, indices, high.flatten(1), signs, levels)


def iq3_xxs(blocks: Tensor) -> IntegerWeight:
    d, indices, words = blocks.split([2, 64, 32], 2)
    return _fours("IQ3_XXS", 1 / 4, d, indices, None, *_signs_and_levels(words))


def iq3_s(blocks: Tensor) -> IntegerWeight:
    d, indices, high, signs, levels = blocks.split([2, 64, 8, 32, 4], 2)
    return _fours("IQ3_S", 1, d, indices, high.flatten(1), signs, Bits(levels, 4).unpack())


def _eights(
    name: str, d: Tensor, indices: Tensor, high: Tensor | None, signs: Tensor, levels: Tensor
) -> IntegerWeight:
    """Sixteen inputs are scaled by d * (their nibble + 1/2) / 4."""
    codebook, grid = _tables(name, 1 / 4)
    codes = GridCodes(indices.flatten(1), high, signs.flatten(1), grid)
    scales = Scales(halves(d), _SUPERBLOCK, Bits(levels.flatten(1), 4), level_offset=0.5)
    return IntegerWeight(d.shape[1] * _SUPERBLOCK, 16, codes, scales, codebook=codebook)


def _fours(
    name: str,
    unit: float,
    d: Tensor,
    indices: Tensor,
    high: Tensor | None,
    signs: Tensor,
    levels: Tensor,
) -> IntegerWeight:
    """Thirty-two inputs are scaled by d * (2 * their level + 1) * `unit`."""
    codebook, grid = _tables(name, unit)
    codes = GridCodes(indices.flatten(1), high, signs.flatten(1), grid)
    scales = Scales(halves(d), _SUPERBLOCK, (2 * levels + 1).view(torch.int8))
    return IntegerWeight(d.shape[1] * _SUPERBLOCK, 32, codes, scales, codebook=codebook)


def halves(field: Tensor) -> Tensor:
    """Float16 [N, blocks], from each block's two bytes."""
    return field.view(torch.float16).squeeze(2).contiguous()


def _signs_and_levels(words: Tensor) -> tuple[Tensor, Tensor]:
    """A 32-bit word holds four times seven signs, and then a level."""
    own = words.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.int32)
    sevens = torch.stack([(own >> at).byte() for at in (0, 7, 14, 21)], 2) & 127
    return _with_eighth_sign(sevens.flatten(1)), (own >> 28).byte() & 15


def _with_eighth_sign(sevens: Tensor) -> Tensor:
    """It makes the number of negative inputs even."""
    parity = sevens ^ sevens << 4
    parity ^= parity << 2
    parity ^= parity << 1
    return sevens | parity & 0x80


@cache
def _tables(name: str, unit: float) -> tuple[Codebook, Grid]:
    kind = getattr(quants, name)
    kind.init_grid()
    entries = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    codebook = Codebook.signed([magnitude * unit for magnitude in kind.grid_map])
    return codebook, Grid(torch.from_numpy(entries.astype(np.uint8)))
