"""Inkling's operations on the native kernels, against the reference backend."""

import pytest
import torch

from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.backend import CpuBackend
from headrace.engine.backends.reference.backend import ReferenceBackend
from tests.relative import RelativeLayer

TOKENS = 400
SIZES = {
    "published": {"heads": 6, "size": 128, "profiles": 16, "extent": 256},
    "sliding": {"heads": 10, "size": 20, "profiles": 5, "extent": 139, "window": 139},
    "less-than-a-vector": {"heads": 2, "size": 7, "profiles": 1, "extent": 3},
}


@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_they_match_the_reference_and_chunks_change_no_bit(instruction_set, dtype, name):
    ops, reference = (
        CpuBackend(dtype, instruction_set, 2),
        ReferenceBackend(torch.device("cpu"), dtype),
    )
    whole, chunked, oracle = (
        RelativeLayer(each, **SIZES[name], blocks=TOKENS // 16) for each in (ops, ops, reference)
    )
    x = torch.randn(TOKENS, whole.width)
    results, tolerance = whole.run(x, [TOKENS]), 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(results, oracle.run(x, [TOKENS]), atol=tolerance, rtol=0)
    assert all(map(torch.equal, chunked.run(x, [3, 330, 1, 1, 65]), results))
