"""Sliding-window layers hold only their window, and still share prefixes."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine.backends.reference.cache import DenseCache
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import PagedKV
from headrace.engine.params import SamplingParams
from tests.engine.ledger import finish, ledger_engine

TEXT = [3 + i * i % 200 for i in range(400)]
PARAMS = SamplingParams(max_tokens=60, ignore_eos=True, seed=1, logprobs=1)


@pytest.mark.parametrize(
    ("windows", "groups", "layers_per_group"),
    [
        ([0] * 30, (0,), 30),
        ([9] * 32, (9,), 32),
        ([9, 0] * 12, (0, 9), 12),
        (([9] * 5 + [0]) * 8, (0, 9, 9, 9, 9, 9), 8),
        (([9] * 5 + [0]) * 4 + [9] * 2, (0, *[9] * 6), 4),
    ],
)
def test_layers_fall_into_groups_of_one_kind(windows, groups, layers_per_group):
    layout = CacheLayout.plan([PagedKV(1, 1, window) for window in windows], lambda spec: 1)
    assert (layout.windows, layout.token_bytes) == (groups, layers_per_group)
    assert len({(layer.group, layer.start) for layer in layout.layers}) == len(windows)
    assert [groups[layer.group] for layer in layout.layers] == windows


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 5, 7])), min_size=1, max_size=40))
def test_layers_of_any_sizes_never_overlap(layers):
    specs = [PagedKV(1, size, window) for size, window in layers]
    layout = CacheLayout.plan(specs, lambda spec: 2 * spec.head_dim)
    cache = DenseCache(layout, 2, 3, torch.uint8, torch.device("cpu"))
    for group, window in enumerate(layout.windows):
        own = [index for index, place in enumerate(layout.layers) if place.group == group]
        cache.data.zero_()
        for index in own:
            assert specs[index].window == window
            for pages in cache.pages[index]:
                pages[1] = index + 1
        expected = [index + 1 for index in own for _ in range(3 * 2 * specs[index].head_dim)]
        first, second = cache.block_views()[0].flatten(1).tolist()
        assert second == expected + [0] * 3 * (layout.token_bytes - layout.filled_bytes(group))
        assert not any(first)


def test_gemma4s_two_shapes_of_head_share_blocks_without_padding():
    specs = ([PagedKV(16, 256, 1024)] * 5 + [PagedKV(4, 512)]) * 10
    layout = CacheLayout.plan(specs, lambda spec: spec.kv_heads * spec.head_dim)
    assert (layout.windows, layout.token_bytes) == ((0, *[1024] * 10), 10 * 4 * 512)


def windowed(folder, windows, **options):
    return ledger_engine(folder, info={"layer_windows": windows}, **options)


async def test_a_sliding_layer_holds_only_its_window(tiny_llama):
    engine, _ = windowed(tiny_llama, (8, 8, 8, 0), max_num_batched_tokens=16)
    generation, held = await engine.submit([TEXT[:200]], PARAMS), []
    async for _ in generation:
        held.append(engine.stats().used_blocks)
    assert 260 // 2 - 2 < max(held) <= 260 // 2 + 3 * (8 // 2 + 2)


async def test_the_context_can_be_longer_than_the_cache_holds_in_full(tiny_llama):
    engine, _ = windowed(tiny_llama, (8, 8, 8, 0), max_num_batched_tokens=16, kv_cache_tokens=150)
    roomy, _ = windowed(tiny_llama, (8, 8, 8, 0))
    assert engine.limits.max_model_len == 4 * 150 - 3 * (8 + 2 * 16 + 4)
    results = [await finish(each.submit([TEXT], PARAMS)) for each in (engine, roomy)]
    assert results[0].outputs == results[1].outputs


@pytest.mark.parametrize("windows", [(8, 0), (8,)], ids=str)
async def test_a_prefix_hit_needs_only_the_blocks_in_each_window(tiny_llama, windows):
    engine, _ = windowed(tiny_llama, windows, max_num_batched_tokens=16, kv_cache_tokens=110)
    cold = await finish(engine.submit([TEXT[:101]], SamplingParams(max_tokens=2, seed=1)))
    await finish(engine.submit([TEXT[7:47]], SamplingParams(max_tokens=1)))
    assert engine.core.cache.pool.find("", first_digest(engine), len(windows) - 1) is None
    warm = await finish(engine.submit([TEXT[:101]], SamplingParams(max_tokens=2, seed=1)))
    assert (warm.prompt.cached_tokens, warm.outputs) == (100, cold.outputs)


def first_digest(engine):
    """Of the first block of TEXT."""
    context = engine.core.cache.new_context("")
    context.append_prompt(TEXT)
    return context.prefix_digests()[0]


async def test_a_step_is_plain_data_and_a_decode_carries_only_what_changed(tiny_llama):
    engine, _ = ledger_engine(tiny_llama, late=True, block_size=16)
    expected = await finish(engine.submit([TEXT[:40]], PARAMS))
    steps, advance = [], engine.core.runner.advance

    def through_a_pipe(step):
        steps.extend([step] if step else [])
        return advance(pickle.loads(pickle.dumps(step)))

    engine.core.runner.advance = through_a_pipe
    assert (await finish(engine.submit([TEXT[:40]], PARAMS))).outputs == expected.outputs
    assert not any(step.added or step.spans for step in steps[1:])
    assert [len(edit.blocks[0]) for step in steps[1:] for edit in step.table_edits] == [1] * 4
