"""NVFP4 in safetensors, which ModelOpt and compressed-tensors store alike under different names."""

from headrace.engine.backends.nvfp4 import GROUP, nvfp4_weight
from headrace.engine.backends.quantized import Bits, IntegerWeight
from headrace.engine.checkpoints.quantization.base import FLOATS, Entry, Tensors
from headrace.engine.errors import StartupError


def nvfp4_entry(codes: str, levels: str, scale: str, tensors: Tensors, *, divides: bool) -> Entry:
    """From the names of its codes, of each group's scale and of the whole tensor's."""
    outputs, pairs = tensors.shape(codes, "U8")
    groups, rest = divmod(2 * pairs, GROUP)
    if rest:
        raise StartupError(f"{codes} has {2 * pairs} inputs, which are not groups of {GROUP}")
    tensors.check(levels, [(outputs, groups)], "F8_E4M3")
    tensors.check(scale, [(), (1,)], *FLOATS)

    def read() -> IntegerWeight:
        own, whole = tensors.read(levels), tensors.scales(scale).float()
        factor = 1 / whole if divides else whole
        for name, values in ((levels, own.float()), (scale, factor)):
            if not values.isfinite().all():
                raise StartupError(f"{name} gives a scale that is not a finite number")
        return nvfp4_weight(Bits(tensors.read(codes), 4), own, factor)

    return Entry((outputs, 2 * pairs), outputs * (pairs + groups + 4), read)
