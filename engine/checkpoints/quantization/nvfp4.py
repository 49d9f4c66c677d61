"""NVFP4 in safetensors, which ModelOpt and compressed-tensors store alike under different names."""

import math

import torch

from headrace.engine.backends.nvfp4 import GROUP, nvfp4_weight
from headrace.engine.backends.quantized import Bits, IntegerWeight
from headrace.engine.checkpoints.quantization.base import FLOATS, Entry, Tensors
from headrace.engine.errors import StartupError

_NAN = 0x7F


def nvfp4_entry(
    codes: str, levels: str, tensors: Tensors, *, times: str = "", over: str = ""
) -> Entry:
    """From the names of its codes and of each group's scale.

    The tensor named `times` multiplies each whole matrix, and the one named `over` divides them.
    """
    *experts, outputs, pairs = tensors.shape(codes, "U8", ranks=(2, 3))
    groups, rest = divmod(2 * pairs, GROUP)
    if rest:
        raise StartupError(f"{codes} has {2 * pairs} inputs, which are not groups of {GROUP}")
    tensors.check(levels, [(*experts, outputs, groups)], "F8_E4M3")
    for name in filter(None, (times, over)):
        tensors.check(name, [tuple(experts), (), (1,)], *FLOATS)
    count = math.prod(experts)

    def read() -> IntegerWeight:
        own, factors = tensors.read(levels), torch.ones(count, dtype=torch.float32)
        if times:
            factors *= tensors.scales(times)
        if over:
            factors /= tensors.scales(over)
        # E4M3's only value that is not finite is NaN. Widening a stack of experts would be slow.
        has_nan = (own.view(torch.uint8) & _NAN == _NAN).any()
        if has_nan or not factors.isfinite().all():
            name = levels if has_nan else over
            raise StartupError(f"{name} gives a scale that is not a finite number")
        by_row = factors.repeat_interleave(outputs)[:, None]
        return nvfp4_weight(
            Bits(tensors.read(codes).view(-1, pairs), 4), own.view(-1, groups), by_row
        )

    return Entry((*experts, outputs, 2 * pairs), count * outputs * (pairs + groups + 4), read)
