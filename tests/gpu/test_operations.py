"""Norms, matmuls and gates against the reference, on shapes that fill no tile."""

import numpy as np
import pytest
import torch

from headrace.engine.backends.batch import pending_token
from headrace.engine.backends.layers import Norm
from headrace.engine.cache.specs import PagedKV, PagedLatent
from headrace.engine.errors import StartupError
from tests.backends.quantized_cases import random_weight
from tests.gpu.support import (
    DEVICE,
    HALF,
    INTERPRETED,
    Span,
    assert_close,
    both_dtypes,
    column_view,
    contents,
    make_batch,
    make_cache,
    needs_fp8,
    randn,
    reference,
    tuned,
)

pytestmark = pytest.mark.gpu


def on_both(compute, dtype, **options):
    """`compute(backend, put)` on the tuned backend and on the reference."""
    return [
        compute(ops, lambda tensor, ops=ops: tensor.to(ops.device, copy=True))
        for ops in (tuned(dtype, **options), reference(dtype, **options))
    ]


@both_dtypes
@pytest.mark.parametrize("shape", [(1, 7), (3, 2, 200), (2, 4096)])
def test_norm(dtype, shape):
    x, weight = 300 * randn(*shape), randn(shape[-1], seed=1)  # squares overflow float16
    actual, expected = on_both(lambda ops, put: ops.norm(put(x), Norm(put(weight), 1e-5)), dtype)
    assert actual.dtype == dtype
    assert_close(actual, expected, dtype)


def test_a_norm_of_groups_of_a_view():
    x, weight = randn(2, 60) * torch.logspace(0, 2, 60), randn(60, seed=1)

    def compute(ops, put):
        return ops.norm(column_view(x, ops.device), Norm(put(weight), 1e-5, groups=3))

    assert_close(*on_both(compute, torch.float32), torch.float32)


@both_dtypes
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid", "relu2"])
def test_activate(dtype, activation):
    x = (5 * randn(2, 1100)).to(dtype)
    results = on_both(lambda ops, _: ops.activate(column_view(x, ops.device), activation), dtype)
    assert_close(*results, dtype)


def test_the_scale_of_a_position_goes_by_its_rotary_one():
    batch, x = make_batch([Span([0], 0, 4)]), randn(4, 9)
    batch.rotary_positions = np.array([0, 99, 100, 123_456], np.int32)

    def compute(ops, _):
        return ops.scale_by_position(column_view(x, ops.device), 0.1, 100, ops.stage(batch))

    actual, expected = on_both(compute, torch.float32)
    assert_close(actual, expected, torch.float32)
    assert torch.equal(actual[:2].cpu(), x[:2])


@both_dtypes
def test_grouped_linear(dtype):
    weights, x = [randn(67, 70, seed=i) / 8 for i in range(3)], randn(66, 210).to(dtype)

    def compute(ops, _, x=x):
        return ops.grouped_linear(column_view(x, ops.device), ops.pack_grouped(weights))

    actual, expected = on_both(compute, dtype)
    assert_close(actual, expected, dtype)
    assert torch.equal(compute(tuned(dtype), None, x[-1:]), actual[-1:])


@pytest.mark.parametrize("options", [{}, pytest.param({"quantization": "fp8"}, marks=needs_fp8)])
@pytest.mark.parametrize("before", [16, 3], ids=["aligned", "not aligned"])
def test_matmuls_take_views(before, options):
    ops, x = tuned(**options), randn(3, 32).to(DEVICE, HALF)
    view = column_view(x, before=before, after=16)
    for weight in (randn(8, 32), random_weight("Q8_0", 8, 32)):
        packed = ops.pack(weight)
        assert torch.equal(ops.linear(view, packed), ops.linear(x, packed))


@both_dtypes
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 200, 70), (530, 9, 1)])
def test_linear_and_logits(dtype, invariant, rows, inputs, outputs):
    x, weight = randn(rows, inputs).to(dtype), randn(inputs, outputs, seed=1).T / inputs**0.5

    def compute(ops, put):
        biased, plain = ops.pack(weight, randn(outputs, seed=2)), ops.pack(weight)
        return ops.linear(put(x.float()), biased), ops.logits(put(x), plain)

    (linear, logits), expected = on_both(compute, dtype, batch_invariant=invariant)
    assert_close(linear, expected[0], dtype)
    assert_close(logits, expected[1], torch.float32)  # never rounded to 16 bits


@both_dtypes
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("invariant", [False, True])
def test_gated_linear(dtype, activation, invariant):
    def compute(ops, put):
        gate, up, bias = randn(1100, 24) / 4, randn(1100, 24, seed=1) / 16, randn(2200, seed=2) / 4
        return ops.gated_linear(
            put(randn(3, 24, seed=3)), ops.pack_gated(gate, up, activation, bias)
        )

    assert_close(*on_both(compute, dtype, batch_invariant=invariant), dtype)


@needs_fp8
@pytest.mark.parametrize("rows", [1, 70])
def test_fp8_matmuls(rows):
    x = (randn(rows, 208) * torch.logspace(0, -3, rows)[:, None]).to(HALF)
    gate, up = (
        randn(70, 208, seed=1) / 16,
        randn(70, 208, seed=2) * torch.logspace(-1, -3, 70)[:, None],
    )

    def compute(ops, put):
        gated = ops.gated_linear(put(x), ops.pack_gated(gate, up, "silu", randn(140) / 4))
        return torch.cat([gated.float(), ops.logits(put(x), ops.pack(gate))])

    actual, expected = on_both(compute, HALF, quantization="fp8")
    assert_close(actual, expected, HALF)
    assert (expected - on_both(compute, HALF)[1]).abs().max() > 0.03  # FP8 is what was compared


@needs_fp8
def test_a_norm_quantizes_for_the_next_matmul(monkeypatch):
    ops = tuned(quantization="fp8")
    weight, norm = ops.pack(randn(20, 48)), Norm(randn(48).to(DEVICE), 1e-5)
    x = ops.norm(randn(3, 48).to(DEVICE), norm)
    separately = ops.linear(x.clone(), weight)
    monkeypatch.delattr("headrace.engine.backends.cuda.fp8.quantize")
    assert torch.equal(ops.linear(ops.norm(randn(3, 48).to(DEVICE), norm), weight), separately)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, pytest.param("fp8", marks=needs_fp8)])
def test_every_shipped_tile_gives_the_same_bits(quantization):
    from headrace.engine.backends.cuda import agreement, tiles

    ops = tuned(quantization=quantization)
    linear = ops.pack_gated(randn(75, 528) / 20, randn(75, 528, seed=1), "silu", randn(150))
    card = "sm_90" if INTERPRETED else ops.instruction_set
    trial, itemsize = agreement.MatmulTrial(linear, HALF), linear.weight.itemsize
    expected = trial.run(tiles.plain_tile(itemsize))
    ladders = [tiles.shipped_ladder(card, *shape, itemsize) for shape in tiles._H100_HALF]
    assert [t for t in set().union(*ladders) if not torch.equal(trial.run(t), expected)] == []


def test_pending_tokens_are_resolved_before_embedding():
    ops, table = tuned(torch.float32), randn(50, 8)
    previous = torch.tensor([[11.0, 0, 0], [-1, 0, 0], [42, 0, 0]], device=DEVICE)
    token_ids = [pending_token(2), 5, pending_token(1)]
    batch = ops.stage(make_batch([Span([n], 0) for n in range(3)], token_ids=token_ids), previous)
    embedded = ops.embed(ops.pack(table, lookup=True), batch.token_ids, 2.0)
    assert torch.equal(embedded.cpu(), 2 * table[[42, 5, 0]])


@pytest.mark.parametrize("previous", [None, torch.zeros(2, 3)])
def test_a_pending_token_with_no_draw_never_reaches_the_device(previous):
    with pytest.raises(IndexError, match="pending token"):
        tuned().stage(make_batch([Span([0], 0)], token_ids=[pending_token(2)]), previous)


def test_cache_copies():
    def compute(ops, put):
        cache = make_cache(ops, 2, 8, blocks=4, block_size=2, layers=3)
        contents(cache).copy_(randn(*contents(cache).shape))
        cache.copy_blocks([0, 1], [1, 3])
        cache.copy_layers([5, 0], range(2), range(1, 3))
        return cache.data.cpu()

    assert torch.equal(*on_both(compute, HALF))


def test_download_holds_the_values_of_the_time_it_was_asked_for():
    tensors = [randn(3, 4).to(DEVICE).T, randn(5).to(DEVICE)]
    expected = [tensor.cpu().numpy().copy() for tensor in tensors]
    wait = tuned().download(tensors)
    for tensor in tensors:
        tensor.zero_()
    for actual, wanted in zip(wait(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert tuned().download([])() == []


@pytest.mark.parametrize("spec", [PagedKV(1, 1024), PagedLatent(1024, 64), PagedLatent(64, 1024)])
def test_a_head_too_large_is_refused_at_load(spec):
    ops = tuned()
    with pytest.raises(StartupError, match=r"up to (512|64) .* have 1024"):
        ops.allocate_cache(ops.plan_cache([spec]), 4, 16)


def test_ranks_are_added_in_order():
    parts = (randn(5, 3, 400) * torch.logspace(-2, 2, 5)[:, None, None]).to(HALF)
    assert torch.equal(tuned().add_ranks(parts.to(DEVICE)).cpu(), reference().add_ranks(parts))
