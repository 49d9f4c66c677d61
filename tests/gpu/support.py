"""These tests run on a GPU, or on the CPU under TRITON_INTERPRET=1, which is how CI runs them."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from headrace.engine.backends.batch import Batch
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.cuda.startup import build_backend
from headrace.engine.backends.reference.fp8 import Fp8ReferenceBackend
from headrace.engine.cache.specs import PagedKV
from headrace.engine.options import EngineOptions

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU = torch.device("cpu")
# The last device, since cuda:0 is every thread's default and would hide a missing switch.
DEVICE = CPU if INTERPRETED else torch.device("cuda", max(0, torch.cuda.device_count() - 1))
# The interpreter's bfloat16 dot gives garbage.
HALF = torch.float16 if INTERPRETED else torch.bfloat16
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

both_dtypes = pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available()
    and not INTERPRETED
    and torch.cuda.get_device_capability(DEVICE) < (8, 9),
    reason="needs sm_89 or later",
)
hardware_only = pytest.mark.skipif(INTERPRETED, reason="needs a real device")


def tuned(dtype=HALF, device=DEVICE, paths=None, **options):
    if INTERPRETED:
        from tests.gpu import interpreter  # Triton is not on every platform

        interpreter.act_like_a_gpu()
    options = EngineOptions(**options)
    return build_backend(device, dtype, options, paths or Paths.asked_for(options))


def reference(dtype=HALF, **options):
    return Fp8ReferenceBackend(CPU, dtype, EngineOptions(**options))


def make_cache(ops, kv_heads, size, blocks, block_size=16, layers=1):
    layout = ops.plan_cache([PagedKV(kv_heads, size)] * layers)
    return ops.allocate_cache(layout, blocks, block_size)


def contents(cache):
    """A view of the cache's memory as numbers."""
    return cache.data.view(cache.pages[0][0].dtype)


def column_view(x, device=DEVICE, before=3, after=2):
    """A copy of `x` that is some columns of a wider tensor, between columns of NaN."""
    return F.pad(x, (before, after), value=torch.nan).to(device)[:, before : before + x.shape[1]]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=tolerance, atol=tolerance)


@dataclass
class Span:
    """`count` new tokens of a sequence, from position `first` on."""

    blocks: list[int]
    first: int
    count: int = 1
    sinks: int = 0
    window: int = 0
    dropped: int = 0


def make_batch(spans, block_size=16, token_ids=None):
    positions, slots = [], []
    tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)))
    for span, table in zip(spans, tables, strict=True):
        table[: len(span.blocks)] = span.blocks
        for position in range(span.first, span.first + span.count):
            stored = position if position < span.sinks else position - span.dropped
            positions.append(position)
            slots.append(span.blocks[stored // block_size] * block_size + stored % block_size)
    arrays = (
        np.zeros(len(slots)) if token_ids is None else token_ids,
        positions,
        [slots],
        np.cumsum([0, *(span.count for span in spans)]),
        [tables],
        *([getattr(span, name) for span in spans] for name in ("sinks", "window", "dropped")),
    )
    return Batch(*(np.array(array, np.int32) for array in arrays))
