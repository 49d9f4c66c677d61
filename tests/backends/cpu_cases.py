"""What the native backend's tests share. They are skipped where it has not been built."""

import numpy as np
import pytest
import torch

from headrace.engine.backends.batch import Batch
from headrace.engine.backends.cpu.reference_int8 import Int8ReferenceBackend
from headrace.engine.backends.reference.backend import ReferenceBackend

native = pytest.importorskip("headrace.engine.backends.cpu._native")

SCHEMES = ["float32", "bfloat16", "int8"]
every_isa = pytest.mark.parametrize("isa", native.instruction_sets())


def random(*shape):
    return torch.randn(shape)


def backends(isa, scheme, threads=2):
    """The native backend and its oracle."""
    from headrace.engine.backends.cpu.backend import CpuBackend

    if scheme == "int8":
        ops = CpuBackend(torch.float32, isa, threads, "int8")
        return ops, Int8ReferenceBackend(ops.device, ops.dtype)
    ops = CpuBackend(getattr(torch, scheme), isa, threads)
    return ops, ReferenceBackend(ops.device, ops.dtype)


def assert_close(result, expected, ops, tolerance=2e-5):
    """Within a share of the largest value. Only these sets round activations to bfloat16."""
    if ops.instruction_set in ("amx", "avx512bf16", "i8mm") and ops.dtype == torch.bfloat16:
        tolerance = 0.015
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance * expected.abs().max())


def make_batch(spans, block_size):
    """Each span is (table, first position, tokens), and optionally sinks, window and dropped."""
    spans = [(*span, 0, 0, 0)[:6] for span in spans]
    tables = np.zeros((len(spans), max(len(span[0]) for span in spans)), np.int32)
    positions, slots, starts = [], [], [0]
    for row, (table, first, count, sinks, _, dropped) in enumerate(spans):
        tables[row, : len(table)] = table
        for position in range(first, first + count):
            held = position if position < sinks else position - dropped
            positions.append(position)
            slots.append(table[held // block_size] * block_size + position % block_size)
        starts.append(len(positions))
    per_token = (np.array(values, np.int32) for values in ([0] * len(slots), positions, [slots]))
    per_sequence = np.array([span[3:] for span in spans], np.int32).T.copy()
    return Batch(*per_token, np.array(starts, np.int32), tables[None], *per_sequence)
