"""Sparse attention on the native kernels, against the reference backend."""

import pytest
import torch

from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.backend import CpuBackend
from headrace.engine.backends.reference.backend import ReferenceBackend
from tests.sparse import SparseLayer

TOKENS = 400
SIZES = {
    # With one head, half the scores tie at zero.
    "ties": {"heads": 6, "size": 24, "index_heads": 1, "dim": 12, "chosen": 150, "ratio": 2},
    "published": {"heads": 16, "size": 256, "index_heads": 4, "dim": 128, "chosen": 70},
    "whole-pages": {"heads": 2, "size": 8, "index_heads": 7, "dim": 48, "chosen": 3, "ratio": 16},
}


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_it_matches_the_reference_and_chunks_change_no_bit(instruction_set, dtype, name):
    ops, reference = (
        CpuBackend(dtype, instruction_set, 2),
        ReferenceBackend(torch.device("cpu"), dtype),
    )
    whole, chunked, oracle = (
        SparseLayer(each, **SIZES[name], blocks=TOKENS // 16) for each in (ops, ops, reference)
    )
    x = torch.randn(TOKENS, whole.width)
    (groups, attended), expected = whole.run(x, [TOKENS]), oracle.run(x, [TOKENS])
    same = (groups == expected[0]).all(dim=1)  # two scores may differ by less than their rounding
    assert same.float().mean() > 0.98
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(attended[same], expected[1][same], atol=tolerance, rtol=0)
    again = chunked.run(x, [3, 330, 1, 1, 65])
    assert torch.equal(again[0], groups) and torch.equal(again[1], attended)
