"""Random weights in our layouts, shaped as each format's reader shapes them."""

import math
from functools import cache

import torch

from headrace.engine.backends.codebooks import Codebook, Grid
from headrace.engine.backends.nvfp4 import nvfp4_weight
from headrace.engine.backends.quantized import Bits, Fp8Weight, GridCodes, IntegerWeight, Scales

# bits, group, zero (None: one for each group), span, levels, mins, runs of the codes and high bits
INTEGERS = {
    "Q4_0": (4, 32, 8, 32, None, False, (16, 1)),
    "Q5_0": (5, 32, 16, 32, None, False, (16, 1)),
    "Q5_1": (5, 32, 0, 32, None, True, (16, 1)),
    "Q8_0": (8, 32, 128, 32, None, False, (1, 1)),
    "Q3_K": (3, 16, 4, 256, (-32, 32), False, (32, 32)),
    "Q4_K": (4, 32, 0, 256, (0, 64), True, (32, 1)),
    "Q5_K": (5, 32, 0, 256, (0, 64), True, (32, 32)),
    "Q6_K": (6, 16, 32, 256, (-128, 128), False, (64, 32)),
    "awq": (4, 128, None, 128, None, False, (1, 1)),
    "act_order": (4, 64, None, 64, None, False, (1, 1)),
    "gptq8": (8, 32, None, 32, None, False, (1, 1)),
    "w8a8": (8, 0, 128, 0, None, False, (1, 1)),
}
# entries, their size, magnitudes. The entries are made up, as the GPU's tests run without gguf.
GRIDS = {
    "IQ2_XXS": (256, 8, (2, 6.25, 10.75)),
    "IQ2_XS": (512, 8, (2, 6.25, 10.75)),
    "IQ2_S": (1024, 8, (2, 6.25, 10.75)),
    "IQ3_XXS": (256, 4, (*range(1, 15, 2), 15.5)),
    "IQ3_S": (512, 4, range(1, 16, 2)),
}
UNEVEN = Codebook([-127, *range(-99, 100, 15), 128])
SMALL = ["Q2_K", "Q3_K", *GRIDS, "IQ4_NL", "IQ4_XS", "NVFP4"]
KINDS = [*dict.fromkeys([*INTEGERS, "fp8_channel", "fp8_block", *SMALL])]


@cache
def tables_of(kind):
    """The last entry has only the largest magnitude."""
    count, size, magnitudes = GRIDS[kind]
    generator = torch.Generator().manual_seed(count)
    entries = torch.randint(len(magnitudes), (count, size), generator=generator, dtype=torch.uint8)
    entries[-1] = len(magnitudes) - 1
    return Codebook.signed(magnitudes), Grid(entries)


class Noise:
    """The random parts of one weight."""

    def __init__(self, outputs, inputs, seed):
        self.outputs, self.inputs = outputs, inputs
        self.generator = torch.Generator().manual_seed(seed)

    def integers(self, low, high, count, dtype=torch.uint8):
        shape = (self.outputs, count)
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype)

    def scales(self, span, size, levels=None, group=32, dtype=torch.float16):
        count = math.ceil(self.inputs / span)
        values = torch.rand(self.outputs, count, generator=self.generator) + 0.5
        values *= size / math.sqrt(self.inputs)
        if levels:
            own = self.integers(*levels, math.ceil(self.inputs / group), torch.int8)
            return Scales((values / 32).half(), span, own)
        return Scales(values.to(dtype), span)

    def plane(self, width, run, fields=None):
        count = math.ceil((fields or self.inputs) * width / 8 / run) * run
        return Bits(self.integers(0, 256, count), width, run)

    def by_nibbles(self, size, offset=0):
        values = self.scales(256, size / 8).values
        return Scales(values, 256, self.plane(4, 1, self.inputs // 16), offset)


def random_weight(kind, outputs, inputs, seed=0):
    """Its values have a standard deviation near 1 / sqrt(inputs)."""
    if kind in SMALL and inputs % 32:  # as a cut between ranks leaves it
        return random_weight(kind, outputs, inputs + -inputs % 32, seed).columns(0, inputs)
    make = _integer if kind in INTEGERS else _small if kind in SMALL else _fp8
    return make(kind, Noise(outputs, inputs, seed))


def _integer(kind, noise):
    bits, group, zero, span, levels, has_mins, runs = INTEGERS[kind]
    inputs, dtype = noise.inputs, torch.bfloat16 if kind == "w8a8" else torch.float16
    group, span = group or inputs, span or inputs
    groups = math.ceil(inputs / group)
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    weight = IntegerWeight(
        inputs,
        group,
        noise.plane(low, runs[0]),
        noise.scales(span, 3 / 2**bits, levels, group, dtype),
        noise.integers(2**bits * 3 // 8, 2**bits * 5 // 8, groups) if zero is None else zero,
        noise.plane(bits - low, runs[1]) if bits > low else None,
        noise.scales(span, 1.5, levels, group) if has_mins else None,
    )
    if kind == "act_order":
        return weight.regrouped(torch.randperm(inputs, generator=noise.generator) // group)
    return weight


def _small(kind, noise):
    inputs = noise.inputs
    if kind in GRIDS:
        (codebook, grid), (count, size, _) = tables_of(kind), GRIDS[kind]
        indices = noise.integers(0, count, inputs // size, torch.int32)
        high = Bits.of((indices >> 8).byte(), size // 4).data if count > 256 else None
        codes = GridCodes(indices.byte(), high, noise.plane(1, 1).data, grid)
        if size == 8:
            return IntegerWeight(inputs, 16, codes, noise.by_nibbles(1 / 8, 0.5), codebook=codebook)
        scales = noise.scales(256, 1 / 4, (1, 32))
        return IntegerWeight(inputs, 32, codes, scales, codebook=codebook)
    if kind == "Q2_K":
        codes, scales = noise.plane(2, 32), noise.by_nibbles(0.6)
        return IntegerWeight(inputs, 16, codes, scales, mins=noise.by_nibbles(0.9))
    if kind == "NVFP4":
        levels = noise.integers(0, 127, inputs // 16).view(torch.float8_e4m3fn)
        codes, whole = noise.plane(4, 8), noise.scales(inputs, 1 / 300).values
        return nvfp4_weight(codes, levels, whole.float() / 1.1)
    scales = noise.scales(32, 1 / 70) if kind == "IQ4_NL" else noise.scales(256, 1 / 40, (-32, 32))
    return IntegerWeight(inputs, 32, noise.plane(4, 16), scales, codebook=UNEVEN)


def _fp8(kind, noise):
    values = torch.randn(noise.outputs, noise.inputs, generator=noise.generator) * 64
    values[0, :4] = torch.tensor([0, 2**-9, -(2**-7), 448])
    own = noise.scales(128 if kind == "fp8_block" else noise.inputs, 1 / 64)
    return Fp8Weight(values.to(torch.float8_e4m3fn), Scales(own.values.float() / 1.1, own.span))
