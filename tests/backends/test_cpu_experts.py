"""The native mixture of experts against the reference, on every instruction set."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.layers import Expert
from tests.backends.cpu_cases import SCHEMES, assert_close, backends, every_isa, native
from tests.experts import mixed, random_experts

BEST = native.instruction_sets()[0]


def tokens(count, width):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(1))


@every_isa
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("sizes", "kind", "activation"),
    [
        ((70, 75), {"renormalize": False}, "silu"),
        ((96, 160), {"packed": True}, "clamped_swiglu"),
    ],
)
def test_experts_match_the_reference_alone_as_in_a_crowd(isa, scheme, sizes, kind, activation):
    (ops, oracle), x = backends(isa, scheme), tokens(37, sizes[0]).bfloat16().float()
    parts = random_experts(*sizes, **kind)
    experts = ops.pack_experts(*parts, activation)
    actual, expected = (
        mixed(ops, experts, x),
        mixed(oracle, oracle.pack_experts(*parts, activation), x),
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, ops, {"float32": 2e-5, "bfloat16": 1e-3, "int8": 0.01}[scheme])
    crowd = torch.cat([torch.full_like(x, torch.nan), x.repeat(60, 1)])  # several blocks each
    assert torch.equal(mixed(ops, experts, crowd)[0][-37:], actual[0])
    assert torch.equal(mixed(ops, experts, x[5:6])[0][0], actual[0][5])


def test_a_tie_goes_to_the_lower_experts_and_the_rest_are_not_read():
    router, each = random_experts(32, 16, chosen=2)
    router, x = replace(router, weight=router.weight * 0), tokens(3, 32)
    poison = Expert(each[0].gate * torch.nan, each[0].up, each[0].down)
    ours, theirs = (
        mixed(ops, ops.pack_experts(router, [*each[:2], poison, poison, poison], "silu"), x)[0]
        for ops in backends(BEST, "float32")
    )
    torch.testing.assert_close(ours, theirs)


def test_experts_that_do_not_fit_are_refused():
    (ops, _), (router, each) = backends(BEST, "float32"), random_experts(32, 16)
    other = random_experts(32, 24)[1][0]
    for parts, cause in [
        ((router, each[:4]), "one output for each expert"),
        ((replace(router, chosen=6), each), "from one to all"),
        ((router, [*each[:4], other]), "wrong shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mixed(ops, ops.pack_experts(*parts, "silu"), tokens(1, 32))
