"""Rotation, the cache store and paged attention against the reference."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.layers import Attention, Norm, Rope
from headrace.engine.cache.specs import PagedKV
from tests.gpu.support import (
    DEVICE,
    HALF,
    Span,
    assert_close,
    both_dtypes,
    column_view,
    contents,
    hardware_only,
    make_batch,
    make_cache,
    needs_fp8,
    randn,
    reference,
    tuned,
)

pytestmark = pytest.mark.gpu


def make_attention(device, heads, kv_heads, size, pairs=None, window=0, normed=False, sinks=False):
    pairs = size // 2 if pairs is None else pairs
    frequencies = 1e4 ** -torch.linspace(0, 1, pairs, dtype=torch.float64)
    rope = Rope(frequencies.to(device), 1.1) if pairs else None
    norms = [Norm((1 + randn(size, seed=n) / 4).to(device), 1e-6) for n in (1, 2) if normed]
    attention = Attention(heads, kv_heads, size, size**-0.5, rope, window, *norms)
    return replace(attention, sinks=2 * randn(heads, seed=3).to(device) if sinks else None)


def store_and_attend(ops, qkv, attention, layer, batch):
    widths = [n * attention.head_dim for n in (attention.heads, *[attention.kv_heads] * 2)]
    queries, keys, values = qkv.split(widths, dim=1)
    ops.store(keys, values, attention, layer, batch)
    return ops.attend(queries, attention, layer, batch)


def with_blocks(spans, block_size):
    """Give each span blocks of its own, scattered over the cache."""
    needs = [(span.first + span.count - 1 - span.dropped) // block_size + 1 for span in spans]
    order = torch.randperm(sum(needs), generator=torch.Generator().manual_seed(0)) + 1
    return [replace(s, blocks=b.tolist()) for s, b in zip(spans, order.split(needs), strict=True)]


def fill_history(layer, spans, layer_window):
    """Random where some query sees, and NaN everywhere else."""
    contents(layer.cache).fill_(torch.nan)
    size = layer.cache.block_size
    for seed, span in enumerate(spans):
        reach = min(span.window or span.first + 1, layer_window or span.first + 1)
        recent = range(max(span.sinks, span.first - reach + 1), span.first)
        stored = [*range(min(span.sinks, span.first)), *(p - span.dropped for p in recent)]
        blocks, offsets = [span.blocks[i // size] for i in stored], [i % size for i in stored]
        for part, pages in enumerate(layer.cache.pages[layer.index]):
            history = randn(len(stored), *pages.shape[2:], seed=2 * seed + part)
            pages[blocks, offsets] = history.to(pages)


def check(spans, dtype, shape, block_size=16, invariant=True, fp8=False, lag=0, **features):
    heads, kv_heads, size = shape
    spans = with_blocks(spans, block_size)
    batch = make_batch(spans, block_size)
    batch.rotary_positions = batch.positions - lag if lag else None
    qkv = randn(len(batch.positions), (heads + 2 * kv_heads) * size).to(dtype)
    blocks, results = 1 + sum(len(span.blocks) for span in spans), []
    options = {"batch_invariant": invariant, "kv_cache_dtype": "fp8" if fp8 else "auto"}
    for ops in (tuned(dtype, **options), reference(dtype, **options)):
        attention = make_attention(ops.device, *shape, **features)
        # Beside a layer of another shape, so that its blocks have a stride of their own.
        layout = ops.plan_cache([PagedKV(1, 3), PagedKV(kv_heads, size)])
        layer = ops.allocate_cache(layout, blocks, block_size).layer(1)
        fill_history(layer, spans, attention.window)
        out = store_and_attend(
            ops, column_view(qkv, ops.device), attention, layer, ops.stage(batch)
        )
        results.append((out, contents(layer.cache).float().nan_to_num(99)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, dtype)


both_kernels = pytest.mark.parametrize("invariant", [True, False], ids=["segmented", "split"])


MIXED = [Span([], 0), Span([], 61, 15), Span([], 130), Span([], 0, 3)]
WINDOWED = [
    Span([], 0, 11, sinks=3, window=4),  # the window leaves the sinks within the chunk
    Span([], 5_000_000, sinks=4, window=70, dropped=4_999_904),  # float32 angles would be wrong
    Span([], 99, 4, window=20, dropped=80),
    Span([], 90, sinks=70, window=9),
    Span([], 20, sinks=4),  # sinks mean nothing without a window
]


@both_dtypes
@pytest.mark.parametrize("shape", [(6, 2, 64), (4, 1, 128), (2, 2, 256)], ids=str)
def test_chunks_and_decodes_in_one_batch(dtype, shape):
    check(MIXED, dtype, shape)


@both_kernels
@pytest.mark.parametrize("size", [64, 512])
def test_a_chunk_of_several_tiles(invariant, size):
    check([Span([], 10, 131 if size == 64 else 37), Span([], 3)], HALF, (2, 1, size), 16, invariant)


@both_kernels
def test_learned_sinks(invariant):
    check([Span([], 600), Span([], 0, 17)], HALF, (3, 1, 64), 16, invariant, sinks=True, window=550)


@needs_fp8
def test_an_fp8_cache():
    check(MIXED, HALF, (2, 1, 64), fp8=True, pairs=0)  # a rotation's last bit could move a rounding


@pytest.mark.parametrize("features", [{}, {"window": 530, "sinks": True}], ids=["plain", "window"])
def test_the_bits_are_the_same_in_a_chunk_split_and_among_many(features):
    ops, attention = tuned(), make_attention(DEVICE, 3, 1, 64, **features)
    cache = make_cache(ops, 1, 64, 70)
    contents(cache).copy_(randn(*contents(cache).shape))
    qkv, blocks = randn(24, 5 * 64).to(DEVICE), list(range(66))

    def attend(rows, *spans):
        return store_and_attend(
            ops, qkv[rows], attention, cache.layer(0), ops.stage(make_batch(spans))
        )

    chunk = attend(range(24), Span(blocks, 1010, 24, sinks=2, window=900))
    last = Span(blocks, 1033, sinks=2, window=900)
    assert torch.equal(attend([23], last)[0], chunk[23])
    assert torch.equal(attend([0] * 31 + [23], *[Span([69], 0)] * 31, last)[-1], chunk[23])
    assert torch.equal(attend(range(5, 22), replace(last, first=1015, count=17)), chunk[5:22])


@both_dtypes
@both_kernels
def test_sinks_and_windows(dtype, invariant):
    check(WINDOWED, dtype, (2, 1, 64), invariant=invariant)


def test_rotary_positions_that_lag_behind_the_addresses():
    """By more than a window, so that the sinks see a query at a negative position."""
    check(WINDOWED[1:4], torch.float32, (2, 1, 16), lag=85)


@pytest.mark.parametrize("window", [1, 6, 72])
def test_a_layer_window_hides_sinks_too(window):
    check(WINDOWED, torch.float32, (2, 1, 64), window=window)


@both_kernels
def test_long_contexts_are_split_and_merged(invariant):
    spans = [Span([], 700), Span([], 2), Span([], 520, 3), Span([], 400, sinks=2, window=99)]
    check(spans, torch.float32, (2, 1, 64), invariant=invariant)


@pytest.mark.parametrize(
    ("shape", "block_size", "features"),
    [
        ((3, 1, 80), 2, {"pairs": 10, "normed": True}),
        ((2, 2, 7), 5, {"pairs": 0}),
        ((18, 1, 8), 128, {"normed": True}),
    ],
    ids=["partial rotary", "no rotary", "more heads than a tile"],
)
def test_unusual_shapes(shape, block_size, features):
    check([Span([], 9, 3), Span([], 70)], torch.float32, shape, block_size, **features)


def test_a_sequence_reads_what_another_stores_in_the_same_step():
    ops, attention = tuned(torch.float32), make_attention(DEVICE, 2, 1, 64)
    cache = make_cache(ops, 1, 64, 3, 4)
    qkv = randn(5, 4 * 64).to(DEVICE)
    batch = make_batch([Span([0, 2], 4), Span([0, 1], 0, 5)], block_size=4)
    out = store_and_attend(
        ops, torch.cat([qkv[4:], qkv]), attention, cache.layer(0), ops.stage(batch)
    )
    assert_close(out[0], out[-1].cpu(), torch.float32)


def test_shapes_that_do_not_fit_are_an_error():
    ops = tuned()
    cache, batch = make_cache(ops, 1, 32, 1), make_batch([Span([0], 0)])
    attention = make_attention(DEVICE, 2, 1, 64)
    with pytest.raises(ValueError, match="does not fit"):
        store_and_attend(ops, randn(1, 256).to(DEVICE), attention, cache.layer(0), ops.stage(batch))


@hardware_only
def test_a_layer_of_more_than_2_to_the_31_elements():
    ops, attention = tuned(), make_attention(DEVICE, 8, 8, 128)
    blocks = 2**31 // (16 * 8 * 128) + 1
    cache = make_cache(ops, 8, 128, blocks)
    batch = ops.stage(make_batch([Span([0], 0, 9), Span([blocks - 1], 0, 9)]))
    out = store_and_attend(
        ops, randn(9, 24 * 128).repeat(2, 1).to(DEVICE), attention, cache.layer(0), batch
    )
    assert torch.equal(out[:9], out[9:])
    assert all(torch.equal(pages[0, :9], pages[-1, :9]) for pages in cache.pages[0])
