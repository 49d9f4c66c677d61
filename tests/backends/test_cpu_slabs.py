"""The native kernels for weights that came quantized."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from headrace.engine.backends.cpu import slabs
from headrace.engine.backends.layers import Expert, Router
from headrace.engine.backends.quantized import (
    Bits,
    IntegerWeight,
    Scales,
    concat,
    dequantize,
    parts_of,
)
from tests.backends.cpu_cases import assert_close, backends, every_isa, random
from tests.backends.quantized_cases import GRIDS, KINDS, SMALL, random_weight
from tests.lora.products import AdaptedLinears, assert_rows_are_independent, mixed_rows

# With float32 the activations stay as they are. With bfloat16 they are rounded to int8.
every_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def unroundable(rows, *weights):
    """Inputs that rounding to int8 does not change: levels, with the largest in every group.

    A group is 32 inputs in the order that a weight stores them, which act-order shuffles.
    """
    inputs = weights[0].shape[1]
    levels = torch.randint(-127, 128, (rows, inputs))
    for part in (part for weight in weights for part in parts_of(weight)):
        order = getattr(part, "order", None)
        for group in (torch.arange(inputs) if order is None else order).split(32):
            levels[:, group.max()] = torch.randint(2, (rows,)) * 254 - 127  # padding is -1
    return levels * (torch.rand(rows, 1) + 0.1) / 100


def rounded(x):
    groups = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    largest = groups.abs().amax(dim=-1, keepdim=True)
    levels = (groups * (torch.full_like(largest, 127) / largest)).round()
    return (levels * largest / 127).flatten(1)[:, : x.shape[1]]


def inputs_of(kind):
    """Where the format allows it, the last group and the last unit are cut short."""
    if kind in ("Q2_K", "Q3_K", "NVFP4"):
        return 336
    return 512 if kind.endswith("_K") else 352 if "Q" in kind else 328


def mixed(kinds, rows, inputs):
    parts = [
        random(count, inputs).bfloat16() / inputs**0.5
        if kind == "plain"
        else random_weight(kind, count, inputs, seed)
        for seed, (kind, count) in enumerate(zip(kinds, rows, strict=True))
    ]
    return concat(parts)


def check_linear(ops, weight):
    whole, bias = dequantize(weight), random(len(weight))
    packed = ops.pack(weight, bias, lookup=True)
    assert torch.equal(ops.embed(packed, torch.arange(len(weight)), 2), whole * 2)
    x = unroundable(90, weight)
    result = ops.linear(x, packed)
    expected = F.linear(x, whole, bias)
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-5 * expected.abs().max())
    for rows in (*range(1, 10), 17):
        assert torch.equal(ops.linear(x[3 : 3 + rows], packed), result[3 : 3 + rows])


@every_isa
@every_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_every_value_is_kept_and_a_row_gets_the_same_bits_in_any_batch(isa, dtype, kind):
    check_linear(backends(isa, dtype)[0], random_weight(kind, 53, inputs_of(kind)))


@every_isa
@every_dtype
@pytest.mark.parametrize(
    "kinds",
    [
        ("Q4_K", "Q6_K", "Q8_0"),
        ("act_order", "awq", "act_order"),
        ("Q5_K", "plain", "fp8_block"),
        ("IQ2_XS", "Q2_K", "IQ3_S"),
    ],
    ids="+".join,
)
def test_rows_of_several_layouts_share_a_linear(isa, dtype, kinds):
    check_linear(backends(isa, dtype)[0], mixed(kinds, (50, 3, 45), 256))


@every_dtype
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "awq", "act_order", "fp8_block", *SMALL])
@pytest.mark.parametrize("cut", [(96, 480), (16, 272), (4, 132)], ids=str)
def test_any_cut_of_the_columns_keeps_its_values(dtype, kind, cut):
    ops, _ = backends("portable", dtype)
    weight = random_weight(kind, 9, 512).columns(*cut)
    assert torch.equal(ops.embed(ops.pack(weight), torch.arange(9)), weight.dequantize())


@pytest.mark.parametrize("kind", SMALL)
def test_a_small_type_is_not_widened_whole_or_in_a_ranks_share(kind):
    weight = random_weight(kind, 2, 768)
    for own in (weight, weight.columns(384, 768), weight.columns(96, 448)):
        (([part],), _) = slabs._describe([own], torch.bfloat16)
        assert part.code.name.startswith(
            "grid" if kind in GRIDS else ("bits2", "bits3", "codebook")
        )


@every_isa
def test_activations_are_rounded_to_int8_in_groups_of_32(isa):
    weight, x = random_weight("Q5_1", 20, 96), random(6, 96)
    x[:, 40] *= 1000
    results = {}
    for scheme in ("float32", "bfloat16", "int8"):
        ops, _ = backends(isa, scheme)
        results[scheme] = ops.linear(x, ops.pack(weight))
    exact, _ = backends(isa, "float32")
    assert_close(results["float32"], x @ weight.dequantize().T, exact)
    assert_close(results["bfloat16"], rounded(x) @ weight.dequantize().T, exact)
    assert torch.equal(results["int8"], results["bfloat16"])


@every_isa
@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q5_0", "Q6_K", "Q8_0", "Q3_K", "IQ4_NL", "IQ2_S", "IQ3_XXS"]
)
def test_the_largest_codes_and_activations_overflow_no_sum(isa, kind):
    ops, _ = backends(isa, "bfloat16")
    weight = random_weight(kind, 4, 256)
    for bits in filter(None, (weight.codes, weight.high)):
        bits.data.fill_(255)
    if kind in GRIDS:
        weight.codes.signs.zero_()
    if kind == "IQ2_S":
        weight.codes.high.fill_(255)
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    result = ops.linear(x, ops.pack(weight))
    torch.testing.assert_close(result, x @ weight.dequantize().T, rtol=1e-4, atol=1e-4)


@every_isa
@every_dtype
def test_nan_stays_in_its_own_row_and_zeros_give_zeros(isa, dtype):
    ops, _ = backends(isa, dtype)
    x = random(7, 256)
    x[1, 200], x[2, 5], x[3] = torch.nan, torch.inf, 0
    result = ops.linear(x, ops.pack(random_weight("Q4_K", 5, 256)))
    assert result.isfinite().any(dim=1).tolist() == [True, False, False, True, True, True, True]
    assert not result[3].any()


@every_isa
def test_every_finite_scale_in_float16_and_every_fp8_value_is_read_exactly(isa):
    ops, _ = backends(isa, "bfloat16")
    halves = torch.arange(1 << 16).short().view(torch.float16).nan_to_num(0, 0, 0).view(64, -1)
    ones = Bits(torch.ones(64, 32 * 1024, dtype=torch.uint8), 8)
    fp8 = random_weight("fp8_channel", 1, 256)
    values = torch.arange(256).byte().view(fp8.values.dtype).float().nan_to_num(0)[None]
    for weight in (
        IntegerWeight(32 * 1024, 32, ones, Scales(halves, 32)),
        replace(fp8, values=values.to(fp8.values.dtype)),
    ):
        rows = ops.embed(ops.pack(weight), torch.arange(len(weight)))
        assert torch.equal(rows, weight.dequantize())


@every_isa
@every_dtype
def test_gated_linears_and_residuals(isa, dtype):
    (ops, _), (exact, reference) = backends(isa, dtype), backends(isa, "float32")
    gate, up = random_weight("Q4_K", 70, 256), mixed(("act_order", "Q6_K"), (9, 61), 256)
    x, bias, residual = unroundable(11, gate, up), random(140), random(11, 70)

    def results(ops):
        gated = ops.gated_linear(x, ops.pack_gated(gate, up, "silu", bias))
        packed = ops.pack(up)
        stack = ops.compile(
            lambda ops, both, _: ops.add(
                ops.scale(ops.columns(both, 256, 326), 1.0),
                ops.linear(ops.columns(both, 0, 256), packed),
            )
        )
        added = stack(torch.cat([x, residual], dim=1), None)
        return torch.stack([gated, added])

    assert_close(results(ops), results(reference), exact)


@every_isa
@every_dtype
@pytest.mark.parametrize(
    "kinds",
    [
        ("Q4_K", "Q4_K", "Q6_K"),
        ("awq", "act_order", "act_order"),
        ("fp8_block", "plain", "Q8_0"),
        ("IQ2_XXS", "IQ3_XXS", "NVFP4"),
    ],
    ids="+".join,
)
def test_experts_may_differ_in_layout_and_in_the_order_of_inputs(isa, dtype, kinds):
    (ops, _), (_, reference) = backends(isa, dtype), backends(isa, "float32")
    weights = mixed(kinds * 2, [256] * 6, 256).split(256)
    each = [Expert(*(weights[(e + i) % 6] for i in (0, 3, 1))) for e in range(4)]
    x = random(13, 256)
    x[:, :4] = torch.rand(13, 4).argsort()  # so that no rounding can change a choice
    router = Router(torch.eye(4, 256), None, chosen=2, renormalize=True)
    experts = ops.pack_experts(each, "silu")

    def mix(ops, experts, x):
        return ops.mix_experts(x, ops.route(x, ops.pack_router(router)), experts)

    result = mix(ops, experts, x)
    expected = mix(reference, reference.pack_experts(each, "silu"), x)
    assert (result - expected).norm() < (1e-5 if dtype == "float32" else 0.03) * expected.norm()
    assert torch.equal(mix(ops, experts, x[5:6]), result[5:6])


@every_isa
@every_dtype
def test_a_grouped_linear_may_differ_in_layout_and_in_the_order_of_inputs(isa, dtype):
    (ops, _), x = backends(isa, dtype), random(9, 4 * 256)
    weights = mixed(("Q4_K", "act_order", "Q8_0", "Q6_K"), [37] * 4, 256).split(37)
    each = [ops.linear(own, ops.pack(w)) for own, w in zip(x.chunk(4, dim=1), weights, strict=True)]
    assert torch.equal(ops.grouped_linear(x, ops.pack_grouped(weights)), torch.cat(each, dim=1))


@every_isa
@every_dtype
def test_adapters_add_to_quantized_weights(isa, dtype):
    def weight(rows, inputs):
        return mixed(("Q4_K", "Q6_K"), (rows - 9, 9), inputs)

    (ops, _), (exact, reference) = backends(isa, dtype), backends(isa, "float32")
    ours, theirs = (AdaptedLinears(own, 256, weight=weight) for own in (ops, reference))
    x, slots = mixed_rows(100, 256)
    assert_close(ours(x, slots), theirs(x, slots), exact, 1e-4 if dtype == "float32" else 0.02)
    assert_rows_are_independent(ours, x, slots)


def test_blocks_are_read_where_they_lie_in_a_file():
    ops, _ = backends("portable", "bfloat16")
    blocks = torch.randint(256, (5, 3, 18), dtype=torch.uint8)
    scales = blocks[..., :2].view(torch.float16)[..., 0].copy_(random(5, 3))
    weight = IntegerWeight(96, 32, Bits(blocks[..., 2:], 4, 16), Scales(scales, 32), 8)
    assert torch.equal(ops.embed(ops.pack(weight), torch.arange(5)), weight.dequantize())


@pytest.mark.parametrize(
    "change",
    [
        lambda w: {"inputs": 512},
        lambda w: {"group": 64},
        lambda w: {"codes": replace(w.codes, run=48)},
        lambda w: {"high": replace(w.high, data=w.high.data[:2])},
        lambda w: {"zeros": torch.zeros(4, 7, dtype=torch.uint8)},
        lambda w: {"codebook": random_weight("IQ4_NL", 1, 32).codebook},
        lambda w: {"order": torch.arange(256) + 1},
    ],
)
def test_parts_that_do_not_fit_each_other_are_refused(change):
    ops, _ = backends("portable", "bfloat16")
    weight = random_weight("Q5_K", 4, 256)
    with pytest.raises(ValueError, match=r"do not fit|no such input"):
        ops.pack(replace(weight, **change(weight)))
