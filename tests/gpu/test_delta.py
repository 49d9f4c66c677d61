"""The gated delta rule and the sigmoid gate."""

import pytest
import torch

from headrace.engine.backends.cuda.self_check import MismatchError
from headrace.engine.backends.delta_check import run_delta_layer
from tests.delta import run_steps
from tests.gpu.support import (
    DEVICE,
    INTERPRETED,
    assert_close,
    both_dtypes,
    randn,
    reference,
    tuned,
)

pytestmark = pytest.mark.gpu

SIZES = [(1, 2, 6, 7)] if INTERPRETED else [(1, 2, 6, 7), (2, 6, 24, 20), (16, 32, 128, 128)]
FEW_GRAPHS = {"max_num_seqs": 5, "max_num_batched_tokens": 16}


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_matches_the_reference_and_padding_changes_nothing(sizes):
    eager = run_steps(tuned(torch.float32, enforce_eager=True), sizes)
    assert_close(eager, run_steps(reference(torch.float32), sizes), torch.float32)
    graphed = tuned(torch.float32, **FEW_GRAPHS)
    assert torch.equal(run_steps(graphed, sizes, compiled=True), eager)
    assert not graphed.warnings


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_chunks_change_no_bit(sizes):
    ops = tuned()
    whole = run_delta_layer(ops, *sizes, [9])
    assert torch.equal(whole, run_delta_layer(ops, *sizes, [1, 2, 5, 1]))


def test_a_new_shape_is_checked_before_it_serves(monkeypatch):
    ops = tuned()
    ops.checks_shapes = True
    run_delta_layer(ops, 1, 1, 4, 4, [1])
    monkeypatch.setattr(
        "headrace.engine.backends.cuda.backend.gated_delta", lambda x, *_: x[:, :3] * 0
    )
    with pytest.raises(MismatchError, match="differs from the reference"):
        run_delta_layer(ops, 1, 1, 4, 3, [1])


@both_dtypes
@pytest.mark.parametrize("gates", [1100, 1])
def test_sigmoid_gate(dtype, gates):
    x, gates = randn(3, 1100).to(dtype), (9 * randn(3, gates, seed=1)).to(dtype)
    result = tuned(dtype).sigmoid_gate(x.to(DEVICE), gates.to(DEVICE))
    assert_close(result, x.float() * gates.float().sigmoid(), dtype)
