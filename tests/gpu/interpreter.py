"""Makes Triton's interpreter round as a GPU does, and be as unforgiving.

Its dot is numpy's, whose order of summing depends on the shapes. A tensor core adds up each 16 or
32 products, and then adds that to the accumulator. Its conversions to FP8 do not round to even.
It runs programs in order, and the CPU's fresh memory is mostly zeros, which both hide faults.
"""

from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.gpu.frozen_graphs import freeze_graphs

_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def _widened(handle, dtype=np.float64):
    is_fp8 = handle.dtype.scalar == tl.float8e4nv
    return (_FP8_VALUES[handle.data] if is_fp8 else handle.data).astype(dtype)


def _dot(self, a, b, accumulator, *_):
    a, b, total = _widened(a), _widened(b), accumulator.data
    for k in range(0, len(b), 16):
        total = (total + a[:, k : k + 16] @ b[k : k + 16]).astype(total.dtype)
    return interpreter.TensorHandle(total, accumulator.dtype.scalar)


def _patch_once_a_launch():
    """It patches the whole language anew for each call of a device function: most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _shuffle_programs():
    builder = interpreter.InterpreterBuilder
    set_index = builder.set_grid_idx

    @cache
    def order(grid):
        return np.random.default_rng(0).permutation(list(np.ndindex(grid))).reshape(*grid, 3)

    builder.set_grid_idx = lambda self, *at: set_index(self, *order(self.grid_dim)[at].tolist())


@cache
def act_like_a_gpu():
    _patch_once_a_launch()
    _shuffle_programs()
    freeze_graphs()
    torch.use_deterministic_algorithms(True, warn_only=True)  # then `empty` is full of NaN
    builder = interpreter.InterpreterBuilder
    convert = builder.create_fp_to_fp

    def fp_to_fp(self, source, target, rounding):
        if target.scalar == tl.float8e4nv:
            values = torch.from_numpy(_widened(source, np.float32)).clamp(-448, 448)
            data = values.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        elif source.dtype.scalar == tl.float8e4nv:
            data = _widened(source, interpreter._get_np_dtype(target))
        else:
            return convert(self, source, target, rounding)
        return interpreter.TensorHandle(data, target.scalar)

    builder.create_dot, builder.create_fp_to_fp = _dot, fp_to_fp
