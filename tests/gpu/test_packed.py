"""Quantized weights on the device: against the reference, and against themselves."""

from dataclasses import replace
from itertools import count

import pytest
import torch

from headrace.engine.backends.cuda import tiles
from headrace.engine.backends.layers import Expert
from headrace.engine.backends.quantized import columns, concat
from headrace.engine.errors import StartupError
from tests.backends.quantized_cases import KINDS, random_weight
from tests.experts import random_experts
from tests.gpu.support import (
    DEVICE,
    HALF,
    TOLERANCES,
    assert_close,
    needs_fp8,
    randn,
    reference,
    tuned,
)
from tests.gpu.test_experts import mixture
from tests.gpu.test_startup import checking, wrap
from tests.lora.products import AdaptedLinears, assert_rows_are_independent, mixed_rows

pytestmark = pytest.mark.gpu

QUICK = ("Q5_K", "Q6_K", "act_order", "w8a8", "fp8_block", "IQ2_XS")
every_kind = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)


def is_packed(linear):
    return hasattr(linear, "parts")


def inputs_of(kind):
    """Where a format allows it, neither whole blocks nor whole groups."""
    return 256 if kind in ("Q4_K", "Q5_K", "Q6_K") else 160


def both(call, dtype=HALF, **options):
    actual, expected = (call(make(dtype, **options)) for make in (tuned, reference))
    assert_close(actual, expected, dtype)


@every_kind
def test_every_value_is_exact_in_a_lookup_and_in_a_product(kind):
    weight, ops = random_weight(kind, 19, inputs_of(kind)), tuned(torch.float32)
    table, expected = ops.pack(weight, lookup=True), weight.dequantize()
    token_ids = torch.tensor([18, 0, 7] * 6, dtype=torch.int32)
    assert torch.equal(ops.embed(table, token_ids.to(DEVICE), 2.0).cpu(), 2 * expected[token_ids])
    picks = torch.eye(weight.shape[1])[2::5]
    head = ops.pack(weight)
    assert is_packed(head)
    assert torch.equal(ops.logits(picks.to(DEVICE), head).cpu(), expected.T[2::5])


@every_kind
def test_a_gated_linear_with_a_bias(kind):
    inputs = inputs_of(kind)
    gate, up = random_weight(kind, 2 * 37, inputs).split(37)
    x = randn(3, inputs).to(HALF)
    both(
        lambda ops: ops.gated_linear(x.to(ops.device), ops.pack_gated(gate, up, "silu", randn(74)))
    )


@pytest.mark.parametrize("invariant", [True, False])
def test_rows_in_different_layouts(invariant):
    parts = [random_weight("act_order", 21, 128, seed) for seed in (0, 1)]
    weight = concat([*parts, randn(5, 128) / 11, random_weight("fp8_channel", 7, 128)])
    x, bias = randn(2, 128).to(HALF), randn(54)

    def run(ops):
        gated = ops.pack_gated(*weight.split(27), "gelu_tanh", bias)
        results = ops.linear(x.to(ops.device), ops.pack(weight, bias))
        return torch.cat([results, ops.gated_linear(x.to(ops.device), gated)], dim=1)

    both(run, batch_invariant=invariant)


@pytest.mark.parametrize("kind", ["Q4_K", "act_order", "fp8_block"])
def test_groups_that_a_cut_has_left_uneven(kind):
    weight, x = columns(random_weight(kind, 9, 256), 24, 173), randn(2, 149).to(HALF)
    both(lambda ops: ops.linear(x.to(ops.device), ops.pack(weight)))


def test_a_row_has_the_same_bits_in_every_tile():
    ops, x = tuned(), randn(tiles.ROWS[-4] + 1, 160).to(DEVICE, HALF)
    head = ops.pack(random_weight("awq", 24, 160))
    x[1] = torch.nan
    whole = ops.logits(x, head)
    for rows in (1, 40):
        assert torch.equal(ops.logits(x[-rows:], head), whole[-rows:])


@needs_fp8
def test_quantization_fp8_multiplies_stored_fp8_rows_in_fp8_and_leaves_the_rest():
    x, ops = randn(3, 160).to(HALF), tuned(quantization="fp8")
    weight = random_weight("fp8_channel", 24, 160)
    assert torch.equal(ops.pack(weight).weight.cpu().float(), weight.values.float())
    in_blocks = ops.pack(random_weight("fp8_block", 24, 160))
    assert in_blocks.is_block_scaled
    many = randn(130, 160).to(DEVICE, HALF)
    assert torch.equal(ops.logits(many[-1:], in_blocks), ops.logits(many, in_blocks)[-1:])
    for kind in ("fp8_channel", "fp8_block", "awq"):
        parts = random_weight(kind, 24, 160).split(12)
        both(
            lambda ops, parts=parts: ops.gated_linear(
                x.to(ops.device), ops.pack_gated(*parts, "silu", randn(24))
            ),
            quantization="fp8",
        )


def quantized_experts(*kinds, hidden=96, inner=160, count=3):
    """The kinds are those of gate, up and down. Each expert has an order of its own."""
    router, _ = random_experts(hidden, inner, count, 2)
    shapes = ((inner, hidden), (inner, hidden), (hidden, inner))

    def expert(seed):
        own = [
            random_weight(k, *s, 3 * seed + i)
            for i, (k, s) in enumerate(zip(kinds, shapes, strict=True))
        ]
        return Expert(*own, randn(2 * inner, seed=seed), randn(hidden, seed=seed))

    return router, [expert(seed) for seed in range(count)]


@pytest.mark.parametrize(
    "kinds",
    [
        ("act_order",) * 3,
        pytest.param(("Q5_1", "fp8_block", "w8a8"), marks=pytest.mark.slow),
        pytest.param(("IQ3_S", "Q2_K", "NVFP4"), marks=pytest.mark.slow),
    ],
)
def test_experts_stay_packed(kinds):
    (router, each), x = quantized_experts(*kinds), randn(3, 96).to(HALF)
    if kinds[0] == "act_order":  # as if calibration had never reached one
        each[1] = replace(each[1], up=replace(each[1].up, order=None))
    assert tuned().pack_experts(each, "silu").is_packed
    both(lambda ops: mixture(ops, router, each, x))


def test_ungated_experts_stay_packed():
    (router, each), x = quantized_experts(*["Q8_0"] * 3, inner=32), randn(2, 96).to(HALF)
    each = [replace(e, gate=None, gate_up_bias=e.gate_up_bias[:32] / 4) for e in each]
    assert tuned().pack_experts(each, "relu2").is_packed
    both(lambda ops: mixture(ops, router, each, x / 4, "relu2"))


@pytest.mark.slow
def test_experts_whose_act_order_groups_are_padded_to_different_lengths():
    """As a rank's share of them is."""
    (router, each), x = (
        quantized_experts("gptq8", "gptq8", "gptq8", inner=128),
        randn(3, 96).to(HALF),
    )
    each[1] = replace(each[1], down=each[1].down.regrouped(torch.arange(128).roll(9) // 33))
    ops = tuned()
    assert (each[1].down.stored_columns, ops.pack_experts(each, "silu").is_packed) == (
        224,
        True,
    )
    both(lambda ops: mixture(ops, router, each, x))


@pytest.mark.slow
@pytest.mark.parametrize(("most", "one"), [("awq", "Q8_0"), ("IQ2_XS", "IQ2_S")])
def test_experts_in_different_layouts_or_grids_are_widened(most, one):
    (router, each), x = quantized_experts(most, most, most, inner=32), randn(2, 96).to(HALF)
    each[2], ops = replace(each[2], up=random_weight(one, 32, 96)), tuned()
    ops.pack_experts(each, "silu")
    assert "widened" in ops.warnings[0]
    both(lambda ops: mixture(ops, router, each, x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "invariant"), [("Q4_0", True), ("act_order", True), ("Q4_0", False)]
)
def test_adapters_over_packed_weights(kind, invariant):
    """In act-order, gate and up have orders of their own, and so are not one part."""

    def linears(ops):
        seeds = count()
        return AdaptedLinears(
            ops, 96, weight=lambda *shape: random_weight(kind, *shape, next(seeds))
        )

    ours, (x, slots) = linears(tuned(batch_invariant=invariant)), mixed_rows(9, 96)
    expected = linears(reference())(x, slots)
    torch.testing.assert_close(
        ours(x, slots), expected, rtol=0, atol=TOLERANCES[HALF] * expected.max()
    )
    if invariant:
        assert_rows_are_independent(ours, x, slots)


def test_a_layout_that_fails_its_check_is_widened(monkeypatch):
    def multiply(original, x, linear, *rest):
        return original(x, linear, *rest) * (1.2 if "int4" in linear.name else 1)

    wrap(monkeypatch, "tunables", "packed_linear", multiply)
    ops, weight, x = checking(), random_weight("awq", 8, 160), randn(2, 160).to(HALF)
    assert is_packed(ops.pack(random_weight("Q8_0", 8, 160), lookup=True))
    assert ops.warnings == ()
    linear = ops.pack(weight)
    assert not is_packed(linear)
    assert_close(ops.linear(x.to(DEVICE), linear), x.float() @ weight.dequantize().T, HALF)
    (warning,) = ops.warnings
    assert "int4/128 weights failed its check, so they are widened" in warning


def test_a_packed_weight_whose_tiles_disagree_runs_on_one(monkeypatch):
    def multiply(original, x, linear, tile, dtype):
        return original(x, linear, tile, dtype) * (1.01 if tile.m < 64 else 1)

    for module in ("operations", "tunables"):
        wrap(monkeypatch, module, "packed_linear", multiply)
    ops, x = checking(), randn(20, 32).to(DEVICE)
    head = ops.pack(random_weight("Q4_0", 8, 32))
    assert torch.equal(ops.logits(x[:1], head), ops.logits(x, head)[:1])
    (warning,) = ops.warnings
    assert "8x32 int4/row failed its check, so it runs on one tile" in warning


@pytest.mark.slow
def test_experts_that_fail_their_check_are_widened_and_then_refused(monkeypatch):
    broken = {True}

    def mix(original, *given):
        return original(*given) * (1.2 if isinstance(given[4].weight, tuple) in broken else 1)

    wrap(monkeypatch, "tunables", "mix", mix)
    (_, each), ops = quantized_experts("awq", "awq", "awq", hidden=32, inner=32), checking()
    assert not ops.pack_experts(each, "silu").is_packed
    assert "failed its check, so they are widened" in ops.warnings[0]
    broken.add(False)
    with pytest.raises(StartupError, match="the experts' kernel failed its check"):
        checking().pack_experts(each, "silu")


@pytest.mark.slow
def test_experts_whose_tiles_disagree_run_on_one(monkeypatch):
    used = []

    def mix(original, *given):
        used.append(given[-1].m)
        return original(*given) * (1.01 if given[-1].m < 64 else 1)

    for module in ("operations", "tunables"):
        wrap(monkeypatch, module, "mix", mix)
    ops = checking()
    mixture(ops, *random_experts(16, 16, 2, 1), randn(1, 16))
    assert used[-1] == 64
    (warning,) = ops.warnings
    assert "2 experts 16x16" in warning
    assert "runs on one tile" in warning
