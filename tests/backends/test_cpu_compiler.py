"""Recorded stacks: what is fused, and that no fusion or reuse of memory loses a value."""

from functools import partial
from random import Random
from types import SimpleNamespace

import pytest
import torch

from headrace.engine.backends.layers import Attention, Norm, Rope
from headrace.engine.backends.recording import Recording
from headrace.engine.cache.specs import PagedKV
from tests.backends.cpu_cases import SCHEMES, backends, every_isa, make_batch, native, random
from tests.experts import random_experts

BEST, WIDTH = native.instruction_sets()[0], 32
NORM = Norm(torch.linspace(0.5, 1.5, WIDTH), 1e-5)
# Another rank that holds twice what this one does.
COLLECTIVES = SimpleNamespace(sum=lambda x: 3 * x, gather=lambda x: torch.stack([x, 2 * x]))


def fused(stack):
    from headrace.engine.backends.cpu.compiler import fuse

    return [call.operation for call in fuse(Recording.of(lambda ops, x, _: stack(ops, x))).calls]


def test_each_kind_of_branch_adds_to_a_spent_residual_in_place():
    def stack(ops, x):
        x = ops.add(x, ops.linear(ops.norm(x, NORM), None))
        x = ops.add(x, ops.norm(ops.linear(x, None), NORM))
        normed = ops.norm(x, NORM)
        return ops.add(x, ops.mix_experts(normed, ops.route(normed, None), None))

    assert fused(stack) == ["norm", "linear", "linear", "norm", "norm", "route", "mix_experts"]


def test_an_add_stays_apart_if_it_would_overwrite_what_is_needed():
    def branch(ops, x):
        return ops.linear(ops.norm(x, NORM), None)

    for stack in [
        lambda ops, x: ops.concat(x, ops.add(x, branch(ops, x))),
        lambda ops, x: ops.concat(ops.columns(x, 0, 1), ops.add(x, branch(ops, x))),
        lambda ops, x: ops.concat(y := branch(ops, x), ops.add(x, y)),
        lambda ops, x: ops.add(ops.columns(x, 0, 1), branch(ops, x)),
        lambda ops, x: ops.add(x, ops.linear(x, None)),
        lambda ops, x: ops.add(x, ops.linear(ops.columns(x, 0, 1), None)),
        lambda ops, x: ops.add(y := branch(ops, x), y),
    ]:
        assert "add" in fused(stack)


def test_reading_a_layers_output_changes_no_bit_of_the_next():
    ops, _ = backends(BEST, "float32")
    router, each = random_experts(WIDTH, 8)
    router, experts = ops.pack_router(router), ops.pack_experts(each, "silu")

    def layers(ops, x, batch, tap=False):
        first = ops.add(x, x)
        normed = ops.norm(first, NORM)
        last = ops.add(first, ops.mix_experts(normed, ops.route(normed, router), experts))
        return ops.concat(last, first) if tap else last

    x, batch = random(9, WIDTH), ops.stage(make_batch([([0], 0, 9)], 16))
    plain, tapped = (ops.compile(partial(layers, tap=tap))(x.clone(), batch) for tap in (0, 1))
    assert torch.equal(tapped, torch.cat([plain, 2 * x], dim=1))


def test_a_stack_may_use_only_the_operations():
    with pytest.raises(TypeError, match="unsupported operand"):
        Recording.of(lambda ops, x, _: x * 2)
    with pytest.raises(AttributeError, match="embed"):
        Recording.of(lambda ops, x, _: ops.embed(None, x))
    with pytest.raises(ValueError, match="own operations"):
        Recording.of(lambda ops, x, _: torch.ones(1, 1))


def random_stack(ops, seed):
    """Thirty operations, mostly on recent values, of which a few are kept to the end."""
    weight = ops.pack(random(WIDTH, WIDTH) / WIDTH**0.5, random(WIDTH))
    router, experts = random_experts(WIDTH, 8)
    router, experts = ops.pack_router(router), ops.pack_experts(experts, "silu")
    steps = [
        lambda ops, x, y: ops.add(x, ops.linear(y, weight)),
        lambda ops, x, y: ops.add(x, ops.norm(y, NORM)),
        lambda ops, x, y: ops.add(x, ops.mix_experts(y, ops.route(y, router), experts)),
        lambda ops, x, y: ops.add(x, y),
        lambda ops, x, y: ops.norm(x, NORM),
        lambda ops, x, y: ops.columns(x, 0, WIDTH),
        lambda ops, x, y: ops.columns(ops.concat(x, y), 5, 5 + WIDTH),
        lambda ops, x, y: ops.all_reduce(x),
        lambda ops, x, y: ops.columns(ops.all_gather(x), 3, 3 + WIDTH),
    ]

    def stack(ops, x, batch):
        chance, values = Random(seed), [x]
        for step in chance.choices(steps[: 7 if seed % 2 else None], k=30):
            values.append(step(ops, *chance.choices(values[-3:], k=2)))
        return ops.concat(values[-1], *chance.choices(values, k=2))

    return stack


def test_random_stacks_give_what_their_operations_do_one_by_one():
    ops, _ = backends(BEST, "float32")
    ops.collectives = COLLECTIVES
    for seed in range(60):
        stack, x = random_stack(ops, seed), random(7, WIDTH)
        expected, compiled = stack(ops, x, None), ops.compile(stack)
        for rows in (7, 1):  # a fused mixture rounds in another order
            error = compiled(x[:rows].clone(), None) - expected[:rows]
            assert error.abs().max() < 1e-4 * expected.abs().max(), seed


@every_isa
@pytest.mark.parametrize("scheme", SCHEMES)
def test_replayed_layers_have_the_bits_of_their_operations_one_by_one(isa, scheme):
    ops, _ = backends(isa, scheme)
    qkv, out = ops.pack(random(96, WIDTH) / 6), ops.pack(random(WIDTH, 48) / 7)
    gate_up, down = ops.pack_gated(*random(2, 75, WIDTH) / 6, "silu"), ops.pack(random(WIDTH, 75))
    frequencies = 0.8 ** torch.arange(6, dtype=torch.float64)
    ropes = [Rope(frequencies), Rope(frequencies, 1.2), None, Rope(frequencies.clone())]

    def layers():
        cache = ops.allocate_cache(ops.plan_cache([PagedKV(2, 12)] * len(ropes)), 13, 16)

        def stack(ops, residual, batch):
            for index, rope in enumerate(ropes):
                own = (Attention(4, 2, 12, 0.3, rope), cache.layer(index), batch)
                x = ops.linear(ops.norm(residual, NORM), qkv)
                q, k, v = (ops.columns(x, *ends) for ends in [(0, 48), (48, 72), (72, 96)])
                ops.store(k, v, *own)
                residual = ops.add(residual, ops.linear(ops.attend(q, *own), out))
                x = ops.linear(ops.gated_linear(ops.norm(residual, NORM), gate_up), down)
                residual = ops.add(residual, ops.norm(x, NORM))
            return residual

        return stack

    eager, compiled = layers(), ops.compile(layers())
    for first, count in [(0, 3), (3, 200), (203, 1)]:
        batch = ops.stage(make_batch([(list(range(13)), first, count, 2, 50)], 16))
        x = random(count, WIDTH)
        assert torch.equal(compiled(x.clone(), batch), eager(ops, x, batch))
