"""Norms, matmuls and gates against the reference, on shapes that fill no tile."""

import numpy as np
import pytest
import torch

from headrace.engine.backends.base import CacheShape
from headrace.engine.backends.batch import pending_token
from headrace.engine.backends.layers import Norm
from headrace.engine.errors import StartupError
from tests.gpu.support import (
    DEVICE,
    HALF,
    INTERPRETED,
    Span,
    assert_close,
    both_dtypes,
    make_batch,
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


@both_dtypes
@pytest.mark.parametrize("normed_branch", [False, True])
def test_project_residual(dtype, normed_branch):
    def compute(ops, put):
        residual, weight = put(randn(5, 72)), ops.pack(randn(72, 40, seed=1) / 8, randn(72, seed=2))
        norm, branch = Norm(put(randn(72, seed=3)), 1e-5), Norm(put(randn(72, seed=4) / 2), 0.1)
        x = put(randn(5, 40, seed=5))
        out = ops.project_residual(x, weight, residual, norm, branch if normed_branch else None)
        return torch.stack([out.float(), residual])

    assert_close(*on_both(compute, dtype), dtype)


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
        cache = ops.allocate_cache(CacheShape(3, 2, 8), 4, 2)
        cache.data.copy_(randn(*cache.data.shape))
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


def test_a_head_too_large_is_refused_at_load():
    with pytest.raises(StartupError, match=r"up to 512 .* have 1024"):
        tuned().allocate_cache(CacheShape(1, 1, 1024), 4, 16)
