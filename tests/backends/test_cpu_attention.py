"""Native paged attention: against the reference, and against itself bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.engine.backends.base import CacheShape
from headrace.engine.backends.layers import Attention, Norm, Rope
from headrace.engine.models.decoder import Decoder, Layer
from tests.backends.cpu_cases import SCHEMES, assert_close, backends, every_isa, make_batch, random

pytestmark = every_isa
every_cache = pytest.mark.parametrize("scheme", ["float32", "bfloat16"])


def attention(heads, kv_heads, head_dim, pairs=None, window=0, norms=False):
    pairs = head_dim // 2 if pairs is None else pairs
    rope = Rope(0.8 ** torch.arange(pairs, dtype=torch.float64), 1.1) if pairs else None
    ramp = torch.linspace(0.5, 1.5, head_dim)
    head_norms = (Norm(ramp, 1e-3), Norm(ramp.flip(0), 1e-2)) if norms else (None, None)
    return Attention(heads, kv_heads, head_dim, head_dim**-0.5, rope, window, *head_norms)


def qkv_for(spec, tokens):
    return random(tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)


class Layered:
    """One attention layer on layer 1 of a cache of its own."""

    def __init__(self, ops, spec, block_size=16, blocks=80):
        self.ops, self.spec, self.block_size = ops, spec, block_size
        shape = CacheShape(2, spec.kv_heads, spec.head_dim)
        self.cache = ops.allocate_cache(shape, blocks, block_size)

    def __call__(self, qkv, *spans, cache_layer=1):
        batch = self.ops.stage(make_batch(spans, self.block_size))
        return self.ops.attend(qkv.clone(), self.spec, self.cache, cache_layer, batch)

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
]


@every_cache
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.heads}x{spec.head_dim}")
@pytest.mark.parametrize("block_size", [16, 48])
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
def test_chunks_threads_blocks_and_drops_change_no_bit(isa, scheme, sinks, window):
    torch.manual_seed(1)
    spec = attention(6, 2, 24)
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
def test_a_window_changes_no_bit_until_it_is_full(isa, scheme):
    spec, (ops, _) = attention(4, 2, 16), backends(isa, scheme)
    qkv, table = qkv_for(spec, 44), [0, 1, 2]
    assert torch.equal(
        Layered(ops, spec)(qkv, (table, 0, 44, 4, 40)), Layered(ops, spec)(qkv, (table, 0, 44))
    )


@every_cache
@pytest.mark.parametrize("shared_blocks", [3, 16, 33])
def test_sharing_a_prefix_changes_no_bit(isa, scheme, shared_blocks):
    torch.manual_seed(2)
    spec, shared = attention(3, 1, 32), shared_blocks * 16
    layer = Layered(backends(isa, scheme, threads=1)[0], spec)
    prefix, own = qkv_for(spec, shared), [qkv_for(spec, 1 + i % 3) for i in range(12)]
    table = list(range(shared_blocks))
    spans = [([*table, 70 - i], shared, len(rows)) for i, rows in enumerate(own)]
    # The others read what the first stores in the same step.
    together = layer(torch.cat([*own, prefix]), *spans, (table, 0, shared))[:-shared]
    alone = [layer(rows, span) for rows, span in zip(own, spans, strict=True)]
    assert torch.equal(together, torch.cat(alone))


@every_cache
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_a_query_does_not_see_cannot_reach_it(isa, scheme, poison):
    spec, (ops, _) = attention(4, 2, 16), backends(isa, scheme)
    qkv, span = qkv_for(spec, 41), ([0, 1, 2], 0, 41, 3, 8)
    clean = Layered(ops, spec)(qkv, span)
    layer = Layered(ops, spec)
    layer(torch.full((48, qkv.shape[1]), poison), ([0, 1, 2], 0, 48))  # a recycled block
    qkv[21] = poison
    result = layer(qkv, span)
    assert not result[21:29].isfinite().any()
    assert torch.equal(result[:21], clean[:21])
    assert torch.equal(result[29:], clean[29:])


def test_positions_far_past_the_context(isa):
    spec, far = attention(2, 1, 16), 1_000_000_000
    qkv = qkv_for(spec, 60)
    results = []
    for ops in backends(isa, "float32"):
        layer = Layered(ops, spec)
        layer(qkv[:16], ([0], 0, 16, 4, 8))
        results.append(layer(qkv[16:], ([0, 1, 2, 3], far + 16, 44, 4, 8, far))[8:])
    torch.testing.assert_close(*results)


@every_cache
def test_copies_carry_keys_and_values(isa, scheme):
    spec = attention(4, 2, 22)
    layer, qkv = Layered(backends(isa, scheme)[0], spec, 32), qkv_for(spec, 41)
    expected = layer(qkv, ([0, 1], 0, 41))[40:]
    layer.cache.copy_blocks([0, 1, 5], [5, 6, 7])
    assert torch.equal(layer(qkv[40:], ([7, 6], 40, 1)), expected)
    layer.cache.copy_layers(range(40), range(1, 2), range(1))
    assert torch.equal(layer(qkv[40:], ([0, 1], 40, 1), cache_layer=0), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_replayed_stack_equals_its_operations_one_by_one(isa, scheme):
    torch.manual_seed(3)
    (ops, _), spec, width = backends(isa, scheme), attention(4, 2, 12, norms=True), 48

    def norm():
        return Norm(1 + random(width) / 4, 1e-5)

    def linear(outputs, inputs):
        return ops.pack(random(outputs, inputs) / inputs**0.5)

    def layer(spec, branch):
        gate_up = ops.pack_gated(*random(2, 75, width) / 7, "silu")
        attend = (norm(), linear(96, width), spec, linear(width, 48))
        return Layer(*attend, norm(), gate_up, linear(width, 75), branch, branch)

    layers = [layer(spec, None), layer(attention(4, 2, 12, 3, 9), norm()), layer(spec, None)]
    model = Decoder(None, ops, linear(9, width), layers, norm(), linear(9, width))
    cache, other = (ops.allocate_cache(model.cache_shape, 20, 16) for _ in range(2))
    model.bind(cache)
    for first, count in [(0, 3), (3, 200), (203, 1)]:
        batch = ops.stage(make_batch([(list(range(20)), first, count, 2, 50)], 16))
        x = random(count, width)
        expected = model._run_layers(other, range(len(model.layers)), x.clone(), batch)
        assert torch.equal(model.forward(x, batch), expected)


def test_wrong_batches_are_refused(isa):
    spec, (ops, _) = attention(2, 1, 8), backends(isa, "bfloat16")
    cache, good = Layered(ops, spec, blocks=4).cache, make_batch([([0, 1], 15, 2)], 16)

    def attend(spec=spec, cache_layer=0, tokens=2, **fields):
        batch = replace(good, **{name: np.array(value, np.int32) for name, value in fields.items()})
        ops.attend(qkv_for(spec, tokens), spec, cache, cache_layer, ops.stage(batch))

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
        ("no such layer", lambda: attend(cache_layer=2)),
        ("not the cache's", lambda: attend(attention(2, 2, 8))),
        ("wider than a head", lambda: attend(attention(2, 1, 8, pairs=5))),
        ("no such block", lambda: cache.copy_blocks([0], [4])),
        ("no such slot", lambda: cache.copy_layers([64], range(1), range(1, 2))),
        ("multiple of 16", lambda: ops.allocate_cache(CacheShape(1, 1, 8), 4, 8)),
    ]
    for message, call in refusals:
        with pytest.raises(ValueError, match=message):
            call()
