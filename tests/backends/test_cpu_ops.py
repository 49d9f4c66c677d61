"""The native linears and elementwise operations, on every instruction set that can run here."""

import numpy as np
import pytest
import torch

from headrace.engine.backends.layers import Norm
from tests.backends.cpu_cases import SCHEMES, assert_close, backends, every_isa, make_batch, random

pytestmark = every_isa
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def linear_tolerance(isa, scheme):
    """With bfloat16 weights, a set that does not widen them rounds activations to 16 bits."""
    return 5e-4 if scheme == "bfloat16" and isa not in ("portable", "dotprod") else 2e-5


@every_scheme
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 5), (33, 49), (64, 96), (190, 131)])
def test_linears_match_the_reference(isa, scheme, inputs, outputs):
    torch.manual_seed(inputs)
    gate, up = random(2, outputs, inputs) / inputs**0.5
    bias, x = random(2 * outputs), random(21, inputs)

    def results(ops):
        return [
            ops.linear(x, ops.pack(gate)),
            ops.logits(x.bfloat16(), ops.pack(gate.bfloat16(), bias[:outputs])),
            ops.linear(x.T.contiguous().T, ops.pack(gate.half().T.contiguous().T)),
            ops.gated_linear(x * 4, ops.pack_gated(gate, up, "silu")),
            ops.gated_linear(x * 4, ops.pack_gated(gate, up, "gelu_tanh", bias)),
            ops.grouped_linear(torch.cat([x, -x, x * 2], dim=1), ops.pack_grouped([gate, up, up])),
            ops.embed(ops.pack(gate, lookup=True), torch.tensor([outputs - 1, 0]), 2.5),
        ]

    native, reference = backends(isa, scheme)
    for result, expected in zip(results(native), results(reference), strict=True):
        assert_close(result, expected, native, linear_tolerance(isa, scheme))


@pytest.mark.parametrize("width", [1, 21, 96])
def test_elementwise_operations_match_the_reference_compiled_or_not(isa, width):
    x, gains = 8 * random(9, 3 * width + 1), random(3 * width)
    batch = make_batch([([0], 3, 9)], 16)
    batch.rotary_positions = np.array([0, 6, 7, 8, 13, 14, 700, 2, 10**9], np.int32)
    cases = [
        lambda ops, x, y, _: ops.add(x, y),
        lambda ops, x, y, _: ops.multiply(x, y),
        lambda ops, x, y, _: ops.multiply(x, ops.columns(y, 0, 1)),
        lambda ops, x, y, _: ops.scale(x, 0.3),
        lambda ops, x, y, _: ops.concat(y, ops.columns(x, 1, 3), x),
        lambda ops, x, y, _: ops.columns(ops.columns(y, 1, 3), 1, 2),
        lambda ops, x, y, _: ops.norm(y, Norm(gains, 0.1)),
        lambda ops, x, y, _: ops.norm(y, Norm(gains, 0.1, groups=3)),
        lambda ops, x, y, batch: ops.scale_by_position(y, 0.1, 7, batch),
        *(
            lambda ops, x, y, _, name=name: ops.activate(y, name)
            for name in ("silu", "gelu_tanh", "sigmoid", "relu2")
        ),
    ]
    native, reference = backends(isa, "float32")
    for case in cases:

        def stack(ops, x, batch, case=case):
            return case(ops, ops.columns(x, 0, 3 * width), ops.columns(x, 1, 3 * width + 1), batch)

        result = stack(native, x, native.stage(batch))
        assert_close(result, stack(reference, x, reference.stage(batch)), native)
        assert torch.equal(native.compile(stack)(x, native.stage(batch)), result)


@every_scheme
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, scheme):
    torch.manual_seed(0)
    gate, up = random(2, 100, 1100) / 30
    x = random(150, 1100)  # more than one block of rows
    results = []
    for threads, height in [(1, 150), (3, 150), (2, 1), (2, 2), (2, 3), (1, 7), (2, 17)]:
        ops, _ = backends(isa, scheme, threads)
        weight = ops.pack_gated(gate, up, "silu")
        grouped = ops.pack_grouped(gate[:20].chunk(2, dim=1))
        parts = [
            ops.concat(ops.gated_linear(rows, weight), ops.grouped_linear(rows, grouped))
            for rows in x.split(height)
        ]
        results.append(torch.cat(parts))
    assert all(torch.equal(result, results[0]) for result in results)


@every_scheme
def test_nan_reaches_its_own_row_and_no_other(isa, scheme):
    ops, _ = backends(isa, scheme)
    x = torch.ones(3, 35)
    x[1, 0] = torch.nan
    result = ops.linear(x, ops.pack(torch.ones(4, 35)))
    assert result[1].isnan().all()
    assert_close(result[::2], torch.full((2, 4), 35.0), ops, linear_tolerance(isa, scheme))


@pytest.mark.parametrize("count", [1, 2, 3, 64, 128])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_the_largest_16_bit_sums_do_not_overflow(isa, count, size):
    ops, _ = backends(isa, "bfloat16")
    signs = torch.tensor([[1.0], [-1.0], [0.0]])
    x, largest = size * signs * (torch.arange(128) < count), 255 / 128
    result = ops.linear(x, ops.pack(largest * signs.expand(3, 128)))
    assert_close(result, size * largest * count * signs @ signs.T, ops, 1e-3)


@pytest.mark.parametrize("outlier", [1, 30, 1000])
def test_outliers_cost_no_more_than_rounding_activations_to_bfloat16(isa, outlier):
    torch.manual_seed(0)
    ops, _ = backends(isa, "bfloat16")
    x, weight = random(64, 576), random(96, 576).bfloat16().float()
    x[:, ::100] *= outlier
    exact = x @ weight.T
    rounded = x.bfloat16().float() @ weight.T
    assert (ops.linear(x, ops.pack(weight)) - exact).norm() < 1.01 * (rounded - exact).norm()


def test_all_but_tiny_weights_keep_every_bit(isa):
    ops, _ = backends(isa, "bfloat16")
    row = torch.tensor([255, -255 / 2, 129 / 16, -255 / 128, 0]) / 1024
    assert torch.equal(ops.embed(ops.pack(row[None]), torch.tensor([0]))[0], row)


def test_int8_extremes_neither_saturate_nor_divide_by_zero(isa):
    ops, _ = backends(isa, "int8")
    signs = torch.tensor([[1.0], [-1.0], [0.0]])
    result = ops.linear(signs.expand(3, 96), ops.pack(signs.expand(3, 96)))
    torch.testing.assert_close(result, 96 * signs @ signs.T)


def test_no_rows_give_no_rows(isa):
    ops, _ = backends(isa, "bfloat16")
    assert ops.linear(torch.empty(0, 8), ops.pack(torch.ones(3, 8))).shape == (0, 3)


def test_wrong_shapes_and_indices_are_refused(isa):
    ops, _ = backends(isa, "bfloat16")
    weight, x, norm = ops.pack(torch.ones(3, 8)), torch.ones(2, 8), Norm(torch.ones(3), 1e-5)
    batch = ops.stage(make_batch([([0], 0, 2)], 16))

    def compiled(stack):
        ops.compile(lambda ops, x, _: stack(ops, x))(x, batch)

    refusals = [
        ("wrong width", lambda: ops.linear(torch.ones(2, 9), weight)),
        ("does not fit", lambda: ops.norm(x, norm)),
        ("one value for each output", lambda: ops.pack(torch.ones(3, 8), torch.ones(4))),
        ("one shape", lambda: ops.pack_gated(torch.ones(3, 8), torch.ones(4, 8), "silu")),
        ("cannot be empty", lambda: ops.pack(torch.ones(0, 8))),
        ("vocabulary", lambda: ops.embed(weight, torch.tensor([3]))),
        ("vocabulary", lambda: ops.embed(weight, ops.upload(np.array([-1], np.int32)))),
        ("one width", lambda: ops.norm(x[:, :3], Norm(torch.ones(3), 1e-5, groups=2))),
        ("needs a gate", lambda: ops.activate(x, "clamped_swiglu")),
        ("of a gate", lambda: ops.pack_gated(x, x, "relu2")),
        ("period", lambda: ops.scale_by_position(x, 0.1, 0, batch)),
        ("does not match", lambda: ops.scale_by_position(x[:1], 0.1, 4, batch)),
        ("no weight", lambda: ops.pack_grouped([])),
        ("wrong shape", lambda: ops.pack_grouped([x, x[:1]])),
        ("wrong width", lambda: ops.grouped_linear(x, ops.pack_grouped([x, x]))),
        ("wrong width", lambda: compiled(lambda ops, x: ops.add(x, ops.columns(x, 0, 3)))),
        ("wrong width", lambda: compiled(lambda ops, x: ops.multiply(x, ops.columns(x, 0, 3)))),
        (
            "wrong width",
            lambda: compiled(lambda ops, x: ops.add(ops.scale(x, 2), ops.linear(x, weight))),
        ),
        ("no such columns", lambda: compiled(lambda ops, x: ops.columns(x, 4, 9))),
    ]
    for message, call in refusals:
        with pytest.raises(ValueError, match=message):
            call()
