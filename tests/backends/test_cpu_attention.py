"""Native paged attention, latent or not: against the reference, and against itself bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.engine.backends.layers import Attention, LatentHeads, Norm, Rope
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import PagedKV, PagedLatent
from tests.backends.cpu_cases import assert_close, backends, every_isa, make_batch, random

pytestmark = every_isa
every_cache = pytest.mark.parametrize("scheme", ["float32", "bfloat16"])


def attention(heads, kv_heads, head_dim, pairs=None, window=0, norms=False):
    pairs = head_dim // 2 if pairs is None else pairs
    rope = Rope(0.8 ** torch.arange(pairs, dtype=torch.float64), 1.1) if pairs else None
    ramp = torch.linspace(0.5, 1.5, head_dim)
    head_norms = (Norm(ramp, 1e-3), Norm(ramp.flip(0), 1e-2)) if norms else (None, None)
    return Attention(heads, kv_heads, head_dim, head_dim**-0.5, rope, window, *head_norms)


def latent(heads, latent_dim, rope_dim):
    rope = Rope(0.8 ** torch.arange(rope_dim // 2, dtype=torch.float64), 1.1)
    return LatentHeads(heads, latent_dim, rope_dim, (latent_dim + rope_dim) ** -0.5, rope)


def name_of(spec):
    size = f"latent{spec.latent_dim}" if isinstance(spec, LatentHeads) else spec.head_dim
    return f"{spec.heads}x{size}"


def either_kind(plain, with_latents):
    return pytest.mark.parametrize("spec", [plain, with_latents], ids=name_of)


def widths(spec):
    """Of what is stored, and then of the queries."""
    if isinstance(spec, LatentHeads):
        return [n * size for n in (1, spec.heads) for size in (spec.latent_dim, spec.rope_dim)]
    return [n * spec.head_dim for n in (spec.kv_heads, spec.kv_heads, spec.heads)]


def qkv_for(spec, tokens):
    return random(tokens, sum(widths(spec)))


def cache_spec(spec):
    if isinstance(spec, LatentHeads):
        return PagedLatent(spec.latent_dim, spec.rope_dim)
    return PagedKV(spec.kv_heads, spec.head_dim)


def store_and_attend(ops, qkv, spec, cache, batch):
    first, second, *queries = qkv.split(widths(spec), dim=1)
    has_latents = isinstance(spec, LatentHeads)
    (ops.store_latent if has_latents else ops.store)(first, second, spec, cache, batch)
    return (ops.attend_latent if has_latents else ops.attend)(*queries, spec, cache, batch)


class Layered:
    """One attention layer on layer 1 of a cache of its own, behind a layer of another shape."""

    def __init__(self, ops, spec, block_size=16, blocks=80):
        self.ops, self.spec, self.block_size = ops, spec, block_size
        layout = ops.plan_cache([PagedKV(1, 6), cache_spec(spec), cache_spec(spec)])
        self.cache = ops.allocate_cache(layout, blocks, block_size)

    def __call__(self, qkv, *spans, cache_layer=1, rotary=None):
        batch = replace(make_batch(spans, self.block_size), rotary_positions=rotary)
        cache = self.cache.layer(cache_layer)
        return store_and_attend(self.ops, qkv, self.spec, cache, self.ops.stage(batch))

    def in_chunks(self, qkv, table, size, sinks=0, window=0, drop=False):
        results = []
        for first in range(0, len(qkv), size):
            kept = -(-sinks // self.block_size)
            gone = max(0, (first - window + 1) // self.block_size - kept) if drop else 0
            blocks, rows = table[:kept] + table[kept + gone :], qkv[first : first + size]
            span = (blocks, first, len(rows), sinks, window, gone * self.block_size)
            results.append(self(rows, span))
        return torch.cat(results)


SPECS = [
    attention(9, 3, 64),
    attention(2, 2, 2),
    attention(7, 1, 22, pairs=5, norms=True),
    attention(2, 2, 80, pairs=0, window=37),
    attention(4, 2, 128, window=270),
    latent(1, 1, 2),
    latent(5, 83, 6),
    latent(51, 21, 10),
    latent(3, 512, 64),
]


@pytest.mark.parametrize("spec", SPECS, ids=name_of)
@pytest.mark.parametrize(("scheme", "block_size"), [("float32", 48), ("bfloat16", 16)])
def test_a_mixed_batch_matches_the_reference(isa, scheme, spec, block_size):
    torch.manual_seed(0)
    blocks = torch.randperm(80).tolist()
    plain, windowed, short = blocks[:20], blocks[20:40], blocks[40:42]
    steps = [
        [(plain, 0, 290), (windowed, 0, 270, 19, 50)],
        [(short, 0, 5), (plain, 290, 1), (windowed, 270, 3, 19, 50)],
        [(windowed[:2] + windowed[4:], 273, 2, 19, 50, 2 * block_size), (short, 5, 1)],
    ]
    native, reference = (Layered(ops, spec, block_size) for ops in backends(isa, scheme))
    for spans in steps:
        qkv = qkv_for(spec, sum(span[2] for span in spans))
        # A key on the edge between two bfloat16 values may round either way.
        tolerance = 2e-5 if scheme == "float32" else 3e-3
        assert_close(native(qkv, *spans), reference(qkv, *spans), native.ops, tolerance)


@every_cache
@pytest.mark.parametrize(("sinks", "window"), [(0, 0), (4, 40), (0, 33), (20, 260)])
@either_kind(attention(6, 2, 24), latent(7, 37, 6))
def test_chunks_threads_blocks_and_drops_change_no_bit(isa, scheme, spec, sinks, window):
    torch.manual_seed(1)
    qkv, table = qkv_for(spec, 540), list(range(34))
    results = [
        Layered(backends(isa, scheme, threads)[0], spec, block_size).in_chunks(
            qkv, table, size, sinks, window, drop and window > 0
        )
        for threads, block_size, size, drop in [
            (1, 16, 540, False),
            (3, 32, 97, True),
            (2, 16, 13, False),
            (1, 16, 1, True),
        ]
    ]
    assert all(torch.equal(result, results[0]) for result in results)


@every_cache
@either_kind(attention(4, 2, 16), latent(4, 16, 8))
def test_a_window_changes_no_bit_until_it_is_full(isa, scheme, spec):
    ops, _ = backends(isa, scheme)
    qkv, table = qkv_for(spec, 44), [0, 1, 2]
    assert torch.equal(
        Layered(ops, spec)(qkv, (table, 0, 44, 4, 40)), Layered(ops, spec)(qkv, (table, 0, 44))
    )


@every_cache
@pytest.mark.parametrize(("shared_blocks", "threads"), [(3, 1), (16, 2), (33, 1)])
@either_kind(attention(3, 1, 32), latent(3, 32, 4))
def test_sharing_a_prefix_changes_no_bit(isa, scheme, spec, shared_blocks, threads):
    torch.manual_seed(2)
    shared = shared_blocks * 16
    layer = Layered(backends(isa, scheme, threads)[0], spec)
    prefix, own = qkv_for(spec, shared), [qkv_for(spec, 1 + i % 3) for i in range(12)]
    table = list(range(shared_blocks))
    spans = [([*table, 70 - i], shared, len(rows)) for i, rows in enumerate(own)]
    # The others read what the first stores in the same step.
    together = layer(torch.cat([*own, prefix]), *spans, (table, 0, shared))[:-shared]
    alone = [layer(rows, span) for rows, span in zip(own, spans, strict=True)]
    assert torch.equal(together, torch.cat(alone))


@every_cache
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@either_kind(attention(4, 2, 14), latent(4, 70, 4))
def test_what_a_query_does_not_see_cannot_reach_it(isa, scheme, spec, poison):
    ops, _ = backends(isa, scheme)
    qkv, span = qkv_for(spec, 41), ([0, 1, 2], 0, 41, 3, 8)
    clean = Layered(ops, spec)(qkv, span)
    layer = Layered(ops, spec)
    [memory] = layer.cache.block_views()
    memory.view(ops.dtype)[:3] = poison  # as any layer of any group may have left a block
    qkv[21] = poison
    result = layer(qkv, span)
    assert not result[21:29].isfinite().any()
    assert torch.equal(result[:21], clean[:21])
    assert torch.equal(result[29:], clean[29:])


@either_kind(attention(4, 2, 16), latent(4, 16, 8))
def test_rotary_positions_turn_but_do_not_address(isa, spec):
    qkv, span = qkv_for(spec, 44), ([0, 1, 2], 0, 44, 4, 20)
    rotary = np.arange(44, dtype=np.int32) // 3 + 5
    ours, theirs = (
        Layered(ops, spec)(qkv, span, rotary=rotary) for ops in backends(isa, "float32")
    )
    torch.testing.assert_close(ours, theirs)


@either_kind(attention(2, 1, 16), latent(2, 16, 8))
def test_positions_far_past_the_context(isa, spec):
    far = 1_000_000_000
    qkv = qkv_for(spec, 60)
    results = []
    for ops in backends(isa, "float32"):
        layer = Layered(ops, spec)
        layer(qkv[:16], ([0], 0, 16, 4, 8))
        results.append(layer(qkv[16:], ([0, 1, 2, 3], far + 16, 44, 4, 8, far))[8:])
    torch.testing.assert_close(*results)


@every_cache
@either_kind(attention(4, 2, 22), latent(4, 22, 4))
def test_copies_carry_keys_and_values(isa, scheme, spec):
    layer, qkv = Layered(backends(isa, scheme)[0], spec, 32), qkv_for(spec, 41)
    expected = layer(qkv, ([0, 1], 0, 41))[40:]
    layer.cache.copy_blocks([0, 1, 5], [5, 6, 7])
    assert torch.equal(layer(qkv[40:], ([7, 6], 40, 1)), expected)
    layer.cache.copy_layers(range(40), [1], [2])
    assert torch.equal(layer(qkv[40:], ([0, 1], 40, 1), cache_layer=2), expected)


@every_cache
def test_layers_of_different_shapes_share_a_block_without_meeting(isa, scheme):
    ops, _ = backends(isa, scheme)
    specs = [attention(4, 2, 22), latent(3, 40, 6), attention(1, 1, 80), latent(2, 7, 2)]
    cache = ops.allocate_cache(ops.plan_cache([cache_spec(spec) for spec in specs]), 2, 16)
    inputs = [qkv_for(spec, 20) for spec in specs]
    for first, count in [(0, 19), (19, 1)]:
        batch = ops.stage(make_batch([([1, 0], first, count)], 16))
        results = [
            store_and_attend(ops, qkv[first : first + count], spec, cache.layer(index), batch)
            for index, (spec, qkv) in enumerate(zip(specs, inputs, strict=True))
        ]
    for spec, qkv, result in zip(specs, inputs, results, strict=True):
        assert torch.equal(result, Layered(ops, spec)(qkv, ([0, 1], 0, 20))[19:])


def test_a_latent_is_cached_once(isa):
    ops, _ = backends(isa, "bfloat16")
    [memory] = ops.allocate_cache(ops.plan_cache([PagedLatent(512, 64)]), 3, 16).block_views()
    assert memory.shape == (3, 16 * (512 + 64) * 2)


@either_kind(attention(2, 1, 8), latent(2, 6, 2))
def test_wrong_batches_are_refused(isa, spec):
    ops, _ = backends(isa, "bfloat16")
    cache, good = Layered(ops, spec, blocks=4).cache, make_batch([([0, 1], 15, 2)], 16)

    def attend(tokens=2, **fields):
        batch = replace(good, **{name: np.array(value, np.int32) for name, value in fields.items()})
        store_and_attend(ops, qkv_for(spec, tokens), spec, cache.layer(1), ops.stage(batch))

    attend()
    refusals = [
        ("slot lies outside", lambda: attend(slots=[[0, 64]])),
        ("slot lies outside", lambda: attend(slots=[[-1, 0]])),
        ("block lies outside", lambda: attend(block_tables=[[[0, 4]]])),
        ("too short", lambda: attend(block_tables=[[[0]]])),
        ("consecutive", lambda: attend(positions=[3, 1])),
        ("out of range", lambda: attend(positions=[-1, 0])),
        ("starts must rise", lambda: attend(starts=[0, 3])),
        ("number of sequences", lambda: attend(sinks=[0, 0])),
        ("whole blocks", lambda: attend(windows=[4], dropped=[3])),
        ("does not match", lambda: attend(tokens=3)),
        ("a position and a slot", lambda: attend(rotary_positions=[0])),
        ("no such block", lambda: cache.copy_blocks([0], [4])),
        ("no such slot", lambda: cache.copy_layers([64], [1], [2])),
        ("no such layer", lambda: cache.copy_layers([0], [1], [3])),
        ("one shape", lambda: cache.copy_layers([0], [1], [0])),
    ]
    for message, call in refusals:
        with pytest.raises(ValueError, match=message):
            call()


def test_wrong_shapes_are_refused(isa):
    ops, _ = backends(isa, "bfloat16")
    plain, heads, x = attention(2, 1, 8), latent(2, 6, 2), random(1, 20)
    layout = ops.plan_cache([cache_spec(plain), cache_spec(heads)])
    cache, batch = ops.allocate_cache(layout, 1, 16), ops.stage(make_batch([([0], 0, 1)], 16))
    first, second = cache.layer(0), cache.layer(1)

    def attend(spec, layer):
        store_and_attend(ops, qkv_for(spec, 1), spec, layer, batch)

    unpadded = CacheLayout.plan([cache_spec(plain)], lambda _: 32)
    refusals = [
        ("not the cache's", lambda: attend(attention(2, 2, 8), first)),
        ("not the cache's", lambda: attend(plain, second)),
        ("not the cache's", lambda: attend(heads, first)),
        ("not the cache's", lambda: attend(latent(2, 8, 2), second)),
        ("wider than a head", lambda: attend(attention(2, 1, 8, pairs=5), first)),
        ("as wide as the key", lambda: attend(replace(heads, rope=plain.rope), second)),
        ("wrong width", lambda: ops.store(x[:, :8], x, plain, first, batch)),
        ("wrong width", lambda: ops.attend(x, plain, first, batch)),
        ("wrong width", lambda: ops.store_latent(x, x[:, :2], heads, second, batch)),
        ("wrong width", lambda: ops.attend_latent(x[:, :12], x, heads, second, batch)),
        ("multiple of 16", lambda: ops.allocate_cache(layout, 4, 8)),
        ("to 1024", lambda: ops.allocate_cache(ops.plan_cache([PagedLatent(1024, 2)]), 1, 16)),
        ("not planned", lambda: ops.allocate_cache(unpadded, 1, 16)),
    ]
    for message, call in refusals:
        with pytest.raises(ValueError, match=message):
            call()
