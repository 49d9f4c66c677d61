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


def random_weight(kind, outputs, inputs, seed=0):
    """Its values have a standard deviation near 1 / sqrt(inputs)."""
    if kind in SMALL and inputs % 32:  # as a cut between ranks leaves it
        return random_weight(kind, outputs, inputs + -inputs % 32, seed).columns(0, inputs)
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, count, dtype=torch.uint8):
        return torch.randint(low, high, (outputs, count), generator=generator, dtype=dtype)

    def scales(span, size, levels=None):
        values = torch.rand(outputs, math.ceil(inputs / span), generator=generator) + 0.5
        values *= size / math.sqrt(inputs)
        if levels:
            return Scales((values / 32).half(), span, integers(*levels, groups, torch.int8))
        return Scales(values.to({"w8a8": torch.bfloat16}.get(kind, torch.float16)), span)

    def plane(width, run, fields=inputs):
        return Bits(integers(0, 256, math.ceil(fields * width / 8 / run) * run), width, run)

    def by_nibbles(size, offset=0):
        return Scales(scales(256, size / 8).values, 256, plane(4, 1, inputs // 16), offset)

    groups = inputs // 32
    if kind in GRIDS:
        (codebook, grid), (count, size, _) = tables_of(kind), GRIDS[kind]
        indices = integers(0, count, inputs // size, torch.int32)
        high = Bits.of((indices >> 8).byte(), size // 4).data if count > 256 else None
        codes = GridCodes(indices.byte(), high, plane(1, 1).data, grid)
        group, own = (
            (16, by_nibbles(1 / 8, 0.5)) if size == 8 else (32, scales(256, 1 / 4, (1, 32)))
        )
        return IntegerWeight(inputs, group, codes, own, codebook=codebook)
    if kind.startswith("IQ4"):
        own = scales(32, 1 / 70) if kind == "IQ4_NL" else scales(256, 1 / 40, (-32, 32))
        return IntegerWeight(inputs, 32, plane(4, 16), own, codebook=UNEVEN)
    if kind == "Q2_K":
        return IntegerWeight(inputs, 16, plane(2, 32), by_nibbles(0.6), mins=by_nibbles(0.9))
    if kind == "NVFP4":
        levels = integers(0, 127, inputs // 16).view(torch.float8_e4m3fn)
        return nvfp4_weight(plane(4, 8), levels, scales(inputs, 1 / 300).values.float() / 1.1)
    if kind not in INTEGERS:
        values = (torch.randn(outputs, inputs, generator=generator) * 64).to(torch.float8_e4m3fn)
        values[0, :4] = torch.tensor([0, 2**-9, -(2**-7), 448]).to(values.dtype)
        own = scales(128 if kind == "fp8_block" else inputs, 1 / 64)
        return Fp8Weight(values, Scales(own.values.float() / 1.1, own.span))
    bits, group, zero, span, levels, has_mins, runs = INTEGERS[kind]
    group, span = group or inputs, span or inputs
    groups = math.ceil(inputs / group)
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    weight = IntegerWeight(
        inputs,
        group,
        plane(low, runs[0]),
        scales(span, 3 / 2**bits, levels),
        integers(2**bits * 3 // 8, 2**bits * 5 // 8, groups) if zero is None else zero,
        plane(bits - low, runs[1]) if bits > low else None,
        scales(span, 1.5, levels) if has_mins else None,
    )
    if kind == "act_order":
        return weight.regrouped(torch.randperm(inputs, generator=generator) // group)
    return weight
