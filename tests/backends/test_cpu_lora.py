"""Adapters on every instruction set, against the reference and bit for bit against themselves."""

from functools import partial

import numpy as np
import pytest
import torch

from headrace.engine.backends.lora import LowRank
from tests.backends.cpu_cases import SCHEMES, assert_close, backends, every_isa
from tests.backends.quantized_cases import KINDS, random_weight
from tests.lora.products import AdaptedLinears, assert_rows_are_independent, mixed_rows


@every_isa
@pytest.mark.parametrize(
    ("scheme", "activation"),
    list(zip(SCHEMES, ["clamped_swiglu", "silu", "gelu_tanh"], strict=True)),
)
def test_adapters_match_the_reference_and_no_row_depends_on_another(isa, scheme, activation):
    ours, theirs = (AdaptedLinears(ops, activation=activation) for ops in backends(isa, scheme))
    x, slots = mixed_rows(150)
    assert_close(ours(x, slots), theirs(x, slots), ours.ops, tolerance=1e-3)
    assert (ours(x, slots) - ours(x, None)).abs().max() > 1
    assert_rows_are_independent(ours, x, slots)


@every_isa
def test_rows_in_several_blocks_keep_their_bits(isa):
    linears = AdaptedLinears(backends(isa, "bfloat16")[0], inputs=2100)
    assert_rows_are_independent(linears, *mixed_rows(200, inputs=2100))


@every_isa
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_over_quantized_weights(isa, kind):
    weight, (x, slots) = partial(random_weight, kind), mixed_rows(30, inputs=256)
    ours, theirs = (AdaptedLinears(ops, 256, weight=weight) for ops in backends(isa, "bfloat16"))
    assert_close(ours(x, slots), theirs(x, slots), ours.ops, tolerance=0.02)
    assert_rows_are_independent(ours, x, slots)


def test_shapes_and_slots_are_checked():
    linears = AdaptedLinears(backends("portable", "float32")[0])
    with pytest.raises(ValueError, match="no such slot"):
        linears.bank.select(np.array([4], np.int32))
    with pytest.raises(ValueError, match="another batch"):
        linears(torch.zeros(3, 71), [0, 1])
    with pytest.raises(ValueError, match="does not fit"):
        linears.down.lora.load(0, [LowRank(torch.zeros(2, 70), torch.zeros(52, 2), 1.0)])
    linears.down.lora = linears.fused.lora
    with pytest.raises(ValueError, match="do not fit"):
        linears.ops.linear(torch.zeros(1, 71), linears.down)
