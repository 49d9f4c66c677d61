"""Notes what would be launched, and which compiled kernel it would take. Nothing is compiled."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import compute_cache_key

TARGET = GPUTarget("cuda", 90, 32)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    key: str  # launches of one kernel with equal keys share a binary
    bound: tuple  # Triton's: the arguments by name, their specialization, and the options


def note_launches(note):
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: TARGET))

    def run(kernel, *arguments, grid, warmup, **named):
        _, keys, *_, bind = kernel.device_caches[0]
        bound = bind(*arguments, **named)
        note(Launch(kernel, grid, compute_cache_key(keys, *bound[1:]), bound))

    triton.JITFunction.run = run
