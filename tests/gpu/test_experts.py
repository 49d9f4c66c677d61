"""The mixture of experts against the reference."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.reference.fp8 import quantize_rows
from tests.experts import mixed, random_experts
from tests.gpu.support import (
    HALF,
    INTERPRETED,
    TOLERANCES,
    assert_close,
    needs_fp8,
    randn,
    reference,
    tuned,
)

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


@pytest.mark.parametrize("options", [{}, pytest.param({"quantization": "fp8"}, marks=needs_fp8)])
def test_biases_at_odd_sizes_in_every_tile(options):
    """25 tokens give three experts 17 rows each on average, which is past the tile for few."""
    router, each = random_experts(67, 33, 3, 2)
    router = replace(router, bias=torch.tensor([9.0, -9.0, 9.0]))
    each = [
        replace(e, gate_up_bias=randn(66, seed=i), down_bias=randn(67, seed=i))
        for i, e in enumerate(each)
    ]
    ops, oracle, x = tuned(**options), reference(), randn(25, 67).to(HALF)
    experts = ops.pack_experts(router, each, "silu")
    together, _ = mixed(ops, experts, x)
    assert torch.equal(mixed(ops, experts, x[-1:])[0], together[-1:])
    each = [rounded(e) for e in each] if options else each
    assert_close(together, mixed(oracle, oracle.pack_experts(router, each, "silu"), x)[0], HALF)


def test_mxfp4_in_half_precision_past_the_last_whole_tile():
    """By the whole result's length: these experts' large sums cancel, which rounding shows."""
    parts, x = random_experts(96, 32, 2, 2, packed=True), randn(2, 96).to(HALF)
    actual, expected = (
        mixed(ops, ops.pack_experts(*parts, "clamped_swiglu"), x)[0]
        for ops in (tuned(), reference())
    )
    assert (actual - expected).norm() < TOLERANCES[HALF] / 2 * expected.norm()


def rounded(expert):
    def through_fp8(weight):
        values, scales = quantize_rows(weight)
        return values.float() * scales[:, None]

    names = ("gate", "up", "down")
    return replace(expert, **{name: through_fp8(getattr(expert, name)) for name in names})


def test_fp8_experts_are_their_rounded_weights():
    (router, each), x = random_experts(64, 32), randn(4, 64).to(HALF)
    ops, oracle = tuned(quantization="fp8"), reference()
    actual, _ = mixed(ops, ops.pack_experts(router, each, "silu"), x)
    each = [rounded(e) for e in each]
    assert_close(actual, mixed(oracle, oracle.pack_experts(router, each, "silu"), x)[0], HALF)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_does_not_depend_on_its_neighbours():
    ops, x = tuned(batch_invariant=True), randn(24 if INTERPRETED else 500, 64)
    experts = ops.pack_experts(*random_experts(64, 48), "silu")
    x[1::3] = torch.nan
    together, _ = mixed(ops, experts, x)
    for token in (0, 23):
        assert torch.equal(mixed(ops, experts, x[token : token + 1])[0][0], together[token])
