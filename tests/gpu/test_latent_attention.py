"""Attention to latents: against the reference, and bit for bit against itself."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.layers import LatentHeads
from headrace.engine.cache.specs import PagedLatent
from tests.gpu.support import (
    HALF,
    Span,
    assert_close,
    column_view,
    contents,
    make_batch,
    needs_fp8,
    randn,
    reference,
    tuned,
)
from tests.gpu.test_attention import MIXED, WINDOWED, fill_history, make_attention, with_blocks
from tests.gpu.test_startup import checking

pytestmark = pytest.mark.gpu


class Layer:
    """Latent heads and their cache, as a stack whose input holds all four operands."""

    def __init__(self, ops, heads, latent, rope, blocks):
        turns = make_attention(ops.device, 1, 1, rope).rope
        self.ops, self.heads = ops, LatentHeads(heads, latent, rope, latent**-0.5, turns)
        layout = ops.plan_cache([PagedLatent(8, 8), PagedLatent(latent, rope)])
        self.cache = ops.allocate_cache(layout, blocks, 16).layer(1)
        self.bounds = torch.tensor([0, latent, rope, heads * latent, heads * rope]).cumsum(0)
        self.width, self.compiled = int(self.bounds[-1]), ops.compile(self.stack)

    def stack(self, ops, x, batch):
        latent, key, *queries = (ops.columns(x, *self.bounds[i : i + 2].tolist()) for i in range(4))
        ops.store_latent(latent, key, self.heads, self.cache, batch)
        return ops.attend_latent(*queries, self.heads, self.cache, batch)

    def __call__(self, x, *spans):
        x = column_view(x, self.ops.device, before=0, after=16)
        return self.compiled(x, self.ops.stage(make_batch(spans))).clone()


@pytest.mark.parametrize(
    ("dtype", "sizes", "spans", "options"),
    [
        (HALF, (3, 40, 6), MIXED, {}),
        (torch.float32, (2, 16, 16), WINDOWED, {"batch_invariant": False}),
        (HALF, (20, 512, 64), [Span([], 18, 2)], {}),
        pytest.param(HALF, (2, 32, 8), MIXED[:2], {"kv_cache_dtype": "fp8"}, marks=needs_fp8),
    ],
    ids=["odd sizes", "sinks and windows", "real sizes", "fp8"],
)
def test_matches_the_reference(dtype, sizes, spans, options):
    spans, results = with_blocks(spans, 16), []
    for make in (tuned, reference):
        ops = make(dtype, enforce_eager=True, **options)
        layer = Layer(ops, *sizes, blocks=1 + sum(len(span.blocks) for span in spans))
        fill_history(layer.cache, spans, 0)
        out = layer(randn(sum(span.count for span in spans), layer.width).to(dtype), *spans)
        results.append((out, contents(layer.cache.cache).float().nan_to_num(99)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, dtype)


LAST = Span(list(range(33)), 521, sinks=2, window=40)  # its window lies in two segments


def with_history(**options):
    layer = Layer(tuned(**options), 2, 24, 8, blocks=34)
    contents(layer.cache.cache).copy_(randn(*contents(layer.cache.cache).shape))
    return layer, randn(18, layer.width)


def test_the_bits_are_the_same_in_a_chunk_split_and_beside_others():
    layer, x = with_history(enforce_eager=True)
    chunk = layer(x, replace(LAST, first=504, count=18))
    assert torch.equal(layer(x[-1:], LAST), chunk[-1:])
    beside = layer(x, Span([33], 0), replace(LAST, first=505, count=17))
    assert torch.equal(beside[1:], chunk[1:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_bits_are_the_same_replayed_and_among_many_and_padding_stores_nothing():
    graphed, _ = with_history(max_num_seqs=4, max_num_batched_tokens=16)
    (eager, x), drafts = with_history(enforce_eager=True), replace(LAST, first=519, count=3)
    expected = eager(x[-3:], drafts)
    assert torch.equal(graphed(x[-3:], drafts), expected)
    assert torch.equal(graphed.cache.cache.data, eager.cache.cache.data)
    assert torch.equal(eager(x[[0] * 31 + [-1]], *[Span([33], 0)] * 31, LAST)[-1], expected[-1])
    assert not graphed.ops.warnings


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", pytest.param("fp8", marks=needs_fp8)])
def test_the_checks_of_a_models_own_shapes_pass(kind):
    ops = checking(enforce_eager=True, kv_cache_dtype=kind)
    layer = Layer(ops, 1, 16, 8, blocks=1)
    x = layer(randn(1, layer.width), Span([0], 0))
    x = ops.scale_by_position(x, 0.1, 9, ops.stage(make_batch([Span([0], 0)])))
    ops.grouped_linear(x, ops.pack_grouped([randn(3, 8), randn(3, 8, seed=1)]))
    assert (len(ops.checked_shapes), ops.warnings) == (4, ())
    assert [name.split()[0] for name in ops.attention.shapes] == ["1/1x16+8"]
