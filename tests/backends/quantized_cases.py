"""Random weights in our layouts, shaped as each format's reader shapes them."""

import math

import torch

from headrace.engine.backends.quantized import Bits, Fp8Weight, IntegerWeight, Scales

# bits, group, zero (None: one for each group), span, levels, mins, runs of the codes and high bits
INTEGERS = {
    "Q4_0": (4, 32, 8, 32, None, False, (16, 1)),
    "Q5_0": (5, 32, 16, 32, None, False, (16, 1)),
    "Q5_1": (5, 32, 0, 32, None, True, (16, 1)),
    "Q8_0": (8, 32, 128, 32, None, False, (1, 1)),
    "Q4_K": (4, 32, 0, 256, (0, 64), True, (32, 1)),
    "Q5_K": (5, 32, 0, 256, (0, 64), True, (32, 32)),
    "Q6_K": (6, 16, 32, 256, (-128, 128), False, (64, 32)),
    "awq": (4, 128, None, 128, None, False, (1, 1)),
    "act_order": (4, 64, None, 64, None, False, (1, 1)),
    "gptq8": (8, 32, None, 32, None, False, (1, 1)),
    "w8a8": (8, 0, 128, 0, None, False, (1, 1)),
}
KINDS = [*INTEGERS, "fp8_channel", "fp8_block"]


def random_weight(kind, outputs, inputs, seed=0):
    """Its values have a standard deviation near 1 / sqrt(inputs)."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, count, dtype=torch.uint8):
        return torch.randint(low, high, (outputs, count), generator=generator, dtype=dtype)

    def scales(span, size, levels=None):
        values = torch.rand(outputs, math.ceil(inputs / span), generator=generator) + 0.5
        values *= size / math.sqrt(inputs)
        if levels:
            return Scales((values / 32).half(), span, integers(*levels, groups, torch.int8))
        return Scales(values.to({"w8a8": torch.bfloat16}.get(kind, torch.float16)), span)

    def plane(width, run):
        return Bits(integers(0, 256, math.ceil(inputs * width / 8 / run) * run), width, run)

    if kind not in INTEGERS:
        values = (torch.randn(outputs, inputs, generator=generator) * 64).to(torch.float8_e4m3fn)
        values[0, :4] = torch.tensor([0, 2**-9, -(2**-7), 448]).to(values.dtype)
        own = scales(128 if kind == "fp8_block" else inputs, 1 / 64)
        return Fp8Weight(values, Scales(own.values.float() / 1.1, own.span))
    bits, group, zero, span, levels, has_mins, runs = INTEGERS[kind]
    group, span = group or inputs, span or inputs
    groups = math.ceil(inputs / group)
    weight = IntegerWeight(
        inputs,
        group,
        plane(8 if bits == 8 else 4, runs[0]),
        scales(span, 3 / 2**bits, levels),
        integers(2**bits * 3 // 8, 2**bits * 5 // 8, groups) if zero is None else zero,
        plane(bits - 4, runs[1]) if 4 < bits < 8 else None,
        scales(span, 1.5, levels) if has_mins else None,
    )
    if kind == "act_order":
        return weight.regrouped(torch.randperm(inputs, generator=generator) // group)
    return weight
