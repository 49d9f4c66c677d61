"""The mixture of experts against the reference."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.reference_fp8 import quantize_rows
from tests.experts import mixed, random_experts
from tests.gpu.support import HALF, INTERPRETED, assert_close, randn, reference, tuned

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "sizes", "kind", "activation"),
    [
        (HALF, (70, 75), {}, "silu"),
        (torch.float32, (40, 24), {"renormalize": False}, "gelu_tanh"),
        (torch.float32, (64, 96), {"packed": True}, "clamped_swiglu"),
    ],
)
def test_experts_match_the_reference(dtype, sizes, kind, activation):
    parts, x = random_experts(*sizes, **kind), randn(21, sizes[0]).to(dtype)
    actual, expected = (
        mixed(ops, ops.pack_experts(*parts, activation), x)
        for ops in (tuned(dtype), reference(dtype))
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, dtype)


def test_fp8_experts_are_their_rounded_weights():
    def rounded(weight):
        values, scales = quantize_rows(weight)
        return values.float() * scales[:, None]

    (router, each), x = random_experts(64, 32), randn(4, 64).to(HALF)
    ops, oracle = tuned(quantization="fp8"), reference()
    actual, _ = mixed(ops, ops.pack_experts(router, each, "silu"), x)
    each = [replace(e, gate=rounded(e.gate), up=rounded(e.up), down=rounded(e.down)) for e in each]
    assert_close(actual, mixed(oracle, oracle.pack_experts(router, each, "silu"), x)[0], HALF)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_does_not_depend_on_its_neighbours():
    # The interpreter's dot is numpy's, whose order changes with the tile's shape.
    ops, x = tuned(batch_invariant=True), randn(24 if INTERPRETED else 500, 64)
    experts = ops.pack_experts(*random_experts(64, 48), "silu")
    x[1::3] = torch.nan
    together, _ = mixed(ops, experts, x)
    for token in (0, 23):
        assert torch.equal(mixed(ops, experts, x[token : token + 1])[0][0], together[token])
