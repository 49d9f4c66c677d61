"""Our quantized layouts: what they mean, and that cutting and joining them changes no value."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.layers import Expert, Router
from headrace.engine.backends.quantized import (
    Bits,
    IntegerWeight,
    MixedWeight,
    Scales,
    concat,
    dequantize,
)
from headrace.engine.backends.reference.backend import ReferenceBackend
from tests.backends.quantized_cases import GRIDS, KINDS, random_weight


def any_weight(kind, outputs, inputs, seed=0):
    if kind != "mixed":
        return random_weight(kind, outputs, inputs, seed)
    parts = [random_weight(own, 2, inputs, seed) for own in ("Q4_K", "Q6_K")]
    return concat([*parts, torch.randn(outputs - 4, inputs).bfloat16()])


def test_a_value_is_scale_times_code_less_zero_less_min():
    def row(*values, dtype=torch.uint8):
        return torch.tensor([values], dtype=dtype)

    weight = IntegerWeight(
        inputs=4,
        group=2,
        codes=Bits(row(0x31, 0x42), 4, run=2),  # 1, 2, 3, 4
        high=Bits(row(0b10_00_01_00), 2),  # 0, 16, 0, 32
        zeros=row(1, 2),
        scales=Scales(row(0.5, dtype=torch.float16), 4, row(2, -4, dtype=torch.int8)),
        mins=Scales(row(0.25, 1, dtype=torch.float32), 2),
    )
    assert weight.dequantize().tolist() == [[-0.25, 16.75, -3, -69]]


@pytest.mark.parametrize("uneven", [False, True])
def test_act_order_gives_each_input_the_scale_and_zero_of_its_group(uneven):
    weight = random_weight("awq", 3, 448)
    groups = torch.randint(4, (448,)) if uneven else torch.randperm(448) // 128
    expected = (weight.unpack().float() - weight.zeros[:, groups]) * weight.scales.values[:, groups]
    assert torch.equal(weight.regrouped(groups).dequantize(), expected)
    assert weight.regrouped(torch.arange(448) // 128) is weight


@pytest.mark.parametrize("kind", [*KINDS, "mixed"])
def test_rows_and_columns_keep_their_values(kind):
    weight = any_weight(kind, 7, 768)
    whole = weight.dequantize()
    for rows in (slice(1, 5), slice(0, None, 2), torch.tensor([6, 0, 3, 3, 1])):
        assert torch.equal(weight[rows].dequantize(), whole[rows])
    for start, stop in ((0, 384), (384, 768), (256, 512), (96, 200), (5, 9), (7, 700)):
        cut = weight.columns(start, stop)
        assert torch.equal(cut.dequantize(), whole[:, start:stop])
        assert torch.equal(cut.columns(1, 3).dequantize(), whole[:, start + 1 : start + 3])
    assert torch.equal(concat(weight.split(3)).to(torch.device("cpu")).dequantize(), whole)


def test_only_rows_of_different_layouts_stay_apart():
    first, second = (random_weight("act_order", 2, 256, seed) for seed in range(2))
    assert isinstance(concat([first, replace(second, order=first.order.clone())]), IntegerWeight)
    joined = concat([first, second, second])
    assert isinstance(joined, MixedWeight)
    assert [len(part) for part in joined.parts] == [2, 4]


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        ("Q4_0", 4.5),
        ("Q4_K", 4.625),
        ("Q6_K", 6.5625),
        ("Q2_K", 2.625),
        ("Q3_K", 3.5625),
        ("IQ2_XXS", 2.3125),
        ("IQ2_S", 2.5625),
        ("IQ3_S", 3.5625),
        ("IQ4_XS", 4.3125),
    ],
)
def test_a_weight_and_its_halves_take_about_the_bits_of_the_file(kind, bits):
    weight = random_weight(kind, 4, 1024)
    assert weight.nbytes == 2 * weight.columns(512, 1024).nbytes == 4 * 1024 * bits / 8


@pytest.mark.parametrize("kind", GRIDS)
def test_a_ranks_share_of_shuffled_heads_stays_in_its_grid(kind):
    weight = random_weight(kind, 3, 1024)
    heads = torch.arange(1024).view(8, 128)[[0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    shuffled = replace(weight, order=heads.argsort())
    share = shuffled.columns(512, 1024)
    assert torch.equal(share.dequantize(), weight.dequantize()[:, heads[512:]])
    assert share.nbytes < 0.52 * weight.nbytes


@pytest.mark.parametrize("kind", ["Q4_K", "act_order", "fp8_block", "mixed"])
def test_the_reference_computes_as_with_the_widened_weights(kind):
    ops = ReferenceBackend(torch.device("cpu"), torch.float32)
    weights = [any_weight(kind, 256, 256, seed) for seed in range(3)]
    x, bias = torch.randn(5, 256), torch.randn(256)
    router = Router(torch.randn(2, 256), None, 1, renormalize=False)

    def results(a, b, c):
        table = ops.pack(a, bias, lookup=True)
        experts = ops.pack_experts([Expert(a, b, c), Expert(c, a, b)], "silu")
        return (
            ops.linear(x, table),
            ops.embed(table, torch.tensor([9, 0, 3])),
            ops.gated_linear(x, ops.pack_gated(a, b, "silu")),
            ops.mix_experts(x, ops.route(x, ops.pack_router(router)), experts),
        )

    torch.testing.assert_close(results(*weights), results(*map(dequantize, weights)))
