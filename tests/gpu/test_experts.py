"""The mixture of experts against the reference."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.layers import Router
from headrace.engine.backends.reference.fp8 import quantize_rows
from headrace.engine.errors import StartupError
from tests.experts import mixed, random_experts
from tests.gpu.support import (
    HALF,
    INTERPRETED,
    TOLERANCES,
    assert_close,
    column_view,
    needs_fp8,
    randn,
    reference,
    tuned,
)
from tests.gpu.test_startup import checking, wrap

pytestmark = pytest.mark.gpu


def mixture(ops, router, each, x, activation="silu"):
    x = column_view(x, ops.device, before=16, after=16)
    return mixed(ops, ops.pack_router(router), ops.pack_experts(each, activation), x)


SIGMOID = {"scoring": "sigmoid", "choice_bias": randn(12, seed=1) / 2}
RULES = {
    "softmax": {"renormalize": False, "scales": randn(12, seed=2)},
    "sigmoid": SIGMOID | {"renormalize": False},
    "sigmoid with a large eps": {"scoring": "sigmoid", "eps": 0.5},
    "groups": SIGMOID | {"groups": 4, "chosen_groups": 2, "scales": torch.full((12,), 2.5)},
    "all of one group": SIGMOID | {"groups": 4, "chosen_groups": 1},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", RULES)
def test_routes_match_the_reference(rule):
    router, x = replace(Router(randn(12, 8), None, 3, True), **RULES[rule]), randn(6, 8)
    x[0], x[1] = torch.nan, 0  # in the second, all logits tie
    actual, expected = (
        ops.route(x.to(ops.device), ops.pack_router(router)).cpu()
        for ops in (tuned(torch.float32), reference(torch.float32))
    )
    assert_close(actual[1:], expected[1:], torch.float32)
    assert len(set(actual[0, :3].tolist()) & set(range(12))) == 3


def test_a_router_is_checked_as_it_loads(monkeypatch):
    rule = replace(Router(randn(12, 8), None, 3, True), **RULES["groups"])
    checking().pack_router(rule)
    wrap(monkeypatch, "tunables", "route", lambda route, x, own: route(x, replace(own, groups=2)))
    with pytest.raises(StartupError, match="the router's kernel failed its check"):
        checking().pack_router(rule)


def test_ungated_experts():
    (router, each), x = random_experts(40, 24), randn(3, 40).to(HALF)
    each = [replace(e, gate=None, gate_up_bias=randn(24, seed=i) / 4) for i, e in enumerate(each)]
    results = (mixture(ops, router, each, x, "relu2") for ops in (checking(), reference()))
    assert_close(*results, HALF)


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
        mixture(ops, *parts, x, activation) for ops in (tuned(dtype), reference(dtype))
    )
    assert_close(actual, expected, dtype)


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
    together = mixture(ops, router, each, x)
    assert torch.equal(mixture(ops, router, each, x[-1:]), together[-1:])
    each = [rounded(e) for e in each] if options else each
    assert_close(together, mixture(oracle, router, each, x), HALF)


def test_mxfp4_in_half_precision_past_the_last_whole_tile():
    """By the whole result's length: these experts' large sums cancel, which rounding shows."""
    parts, x = random_experts(96, 32, 2, 2, packed=True), randn(2, 96).to(HALF)
    actual, expected = (mixture(ops, *parts, x, "clamped_swiglu") for ops in (tuned(), reference()))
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
    actual = mixture(ops, router, each, x)
    each = [rounded(e) for e in each]
    assert_close(actual, mixture(oracle, router, each, x), HALF)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_does_not_depend_on_its_neighbours():
    ops, x = tuned(batch_invariant=True), randn(24 if INTERPRETED else 500, 64)
    parts = random_experts(64, 48)
    x[1::3] = torch.nan
    together = mixture(ops, *parts, x)
    for token in (0, 23):
        assert torch.equal(mixture(ops, *parts, x[token : token + 1])[0], together[token])
