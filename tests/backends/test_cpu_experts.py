"""The native mixture of experts against the reference, on every instruction set."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.layers import Expert, Router
from tests.backends.cpu_cases import SCHEMES, assert_close, backends, every_isa, native, random
from tests.experts import mixed, random_experts

BEST = native.instruction_sets()[0]


def tokens(count, width):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(1))


def packed(ops, router, experts, activation="silu"):
    return ops.pack_router(router), ops.pack_experts(experts, activation)


@every_isa
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("sizes", "kind", "activation"),
    [
        ((70, 75), {"renormalize": False}, "silu"),
        ((70, 75), {"gated": False}, "relu2"),
        ((32, 64), {"gated": False, "packed": True}, "relu2"),
        ((96, 160), {"packed": True}, "clamped_swiglu"),
    ],
)
def test_experts_match_the_reference_alone_as_in_a_crowd(isa, scheme, sizes, kind, activation):
    (ops, oracle), x = backends(isa, scheme), tokens(37, sizes[0]).bfloat16().float()
    parts = random_experts(*sizes, **kind)
    ours, theirs = packed(ops, *parts, activation), packed(oracle, *parts, activation)
    result, tolerance = mixed(ops, *ours, x), {"float32": 2e-5, "bfloat16": 1e-3, "int8": 0.01}
    assert_close(result, mixed(oracle, *theirs, x), ops, tolerance[scheme])
    crowd = torch.cat([torch.full_like(x, torch.nan), x.repeat(60, 1)])  # several blocks each
    assert torch.equal(mixed(ops, *ours, crowd)[-37:], result)
    assert torch.equal(mixed(ops, *ours, x[5:6])[0], result[5])


@every_isa
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"scoring": "sigmoid", "eps": 0.1},
        {"scoring": "sigmoid", "groups": 7, "chosen_groups": 2},
        {"scoring": "sigmoid", "groups": 3, "chosen_groups": 3},
    ],
    ids=str,
)
def test_routes_match_the_reference(isa, rule, renormalize):
    bias, scales, choice_bias = random(3, 21)
    rule = rule and rule | {"choice_bias": choice_bias / 4 - 1}  # so that merits are negative too
    router = Router(random(21, 35) / 6, bias, 4, renormalize, scales=scales, **rule)
    x = tokens(50, 35)
    x[0] = torch.nan
    ours, theirs = (ops.route(x, ops.pack_router(router)) for ops in backends(isa, "float32"))
    torch.testing.assert_close(ours[1:], theirs[1:])
    assert len(set(ours[0, :4].tolist()) & set(range(21))) == 4


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_tie_goes_to_the_lower_experts_and_the_rest_are_not_read(scoring):
    router, each = random_experts(32, 16, chosen=2)
    router, x = replace(router, weight=router.weight * 0, scoring=scoring), tokens(3, 32)
    poison = Expert(each[0].gate * torch.nan, each[0].up, each[0].down)
    ours, theirs = (
        mixed(ops, *packed(ops, router, [*each[:2], poison, poison, poison]), x)
        for ops in backends(BEST, "float32")
    )
    torch.testing.assert_close(ours, theirs)


def test_a_route_to_no_expert_spoils_only_its_own_token():
    ops, _ = backends(BEST, "float32")
    routes = torch.tensor([[4, 1.0], [5, 1], [-1, 1], [torch.nan, 1]])
    result = ops.mix_experts(tokens(4, 32), routes, packed(ops, *random_experts(32, 16))[1])
    assert result[0].isfinite().all() and result[1:].isnan().all()


def test_experts_that_do_not_fit_are_refused():
    (ops, _), (router, each) = backends(BEST, "float32"), random_experts(32, 16)
    other = random_experts(32, 24)[1][0]
    for parts, cause in [
        ((replace(router, chosen=6), each), "all of the experts"),
        ((replace(router, groups=0), each), "all of the groups"),
        ((replace(router, groups=2), each), "of one size"),
        ((replace(router, groups=5), each), "at least two"),
        ((replace(router, scales=torch.ones(4)), each), "one for each expert"),
        ((router, [*each[:4], other]), "wrong shape"),
        ((router, [replace(other, down=each[0].down)] * 5), "wrong shape"),
        ((router, [*each[:4], replace(each[4], gate=None)]), "two weights"),
        ((router, random_experts(24, 16)[1]), "wrong width"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mixed(ops, *packed(ops, *parts), tokens(1, 32))
