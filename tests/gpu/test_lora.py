"""Adapters' kernels against the reference, and bit for bit against themselves."""

import pytest
import torch

from tests.gpu.support import HALF, TOLERANCES, needs_fp8, reference, tuned
from tests.lora.products import AdaptedLinears, assert_rows_are_independent, mixed_rows

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "inputs", "options"),
    [
        (HALF, 71, {}),
        pytest.param(torch.float32, 1100, {"batch_invariant": False}, marks=slow),
        pytest.param(HALF, 64, {"quantization": "fp8"}, marks=[slow, needs_fp8]),
    ],
)
def test_adapters_match_the_reference(dtype, inputs, options):
    x, slots = mixed_rows(9, inputs)
    x, slots = x.repeat(3, 1), slots + [1] * 18  # one slot has two tiles
    actual, expected = (
        AdaptedLinears(make(dtype, **options), inputs)(x, slots) for make in (tuned, reference)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[dtype] * expected.max())


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_token_depends_on_another():
    assert_rows_are_independent(AdaptedLinears(tuned()), *mixed_rows(40))
