"""Compiled stacks: which neighbours share a launch, and that sharing it changes no meaning."""

import pytest
import torch

from headrace.engine.backends.layers import Norm
from tests.experts import random_experts
from tests.gpu.support import Span, assert_close, make_batch, make_cache, randn, reference, tuned
from tests.gpu.test_attention import make_attention

pytestmark = pytest.mark.gpu

WIDTH = 16


class Stacks:
    """Each method is a stack, whose input is twice as wide as its residual."""

    def __init__(self, ops):
        self.norm, self.other = (Norm(randn(WIDTH, seed=n).to(ops.device), 0.1) for n in (1, 2))
        self.halves = Norm(self.norm.weight, 0.1, groups=2)
        self.qkv, self.square = (ops.pack(randn(n * WIDTH, WIDTH) / 4) for n in (3, 1))
        self.gate_up = ops.pack_gated(*(randn(2, WIDTH, WIDTH) / 4), "silu")
        self.attention = make_attention(ops.device, 1, 1, WIDTH)
        self.cache = make_cache(ops, 1, WIDTH, blocks=1, layers=2)
        router, each = random_experts(WIDTH, 8, 3, 2)
        self.router, self.experts = ops.pack_router(router), ops.pack_experts(each, "silu")

    def llama(self, ops, x, batch):
        residual, layer = ops.columns(x, 0, WIDTH), self.cache.layer(0)
        qkv = ops.linear(ops.norm(residual, self.norm), self.qkv)
        queries, keys, values = (ops.columns(qkv, n * WIDTH, (n + 1) * WIDTH) for n in range(3))
        ops.store(keys, values, self.attention, layer, batch)
        branch = ops.linear(ops.attend(queries, self.attention, layer, batch), self.square)
        residual = ops.add(residual, branch)
        inner = ops.gated_linear(ops.norm(residual, self.norm), self.gate_up)
        branch = ops.norm(ops.linear(inner, self.square), self.other)
        return ops.concat(ops.norm(ops.add(residual, branch), self.norm), x)

    def mixture(self, ops, x, batch):
        x = ops.columns(x, 0, WIDTH)
        routes = ops.route(x, self.router)
        return ops.concat(ops.mix_experts(x, routes, self.experts), routes)

    def gates(self, ops, x, batch):
        gate, one = ops.columns(x, 0, WIDTH), ops.columns(x, WIDTH, WIDTH + 1)
        x = ops.multiply(ops.activate(gate, "silu"), ops.columns(x, WIDTH, 2 * WIDTH))
        x = ops.multiply(x, ops.activate(one, "sigmoid"))
        return ops.multiply(ops.activate(x, "relu2"), one)

    def values_that_are_read_again(self, ops, x, batch):
        residual = ops.scale(ops.columns(x, 0, WIDTH), 2.0)
        view, branch = ops.columns(residual, 1, 3), ops.norm(residual, self.other)
        normed = ops.norm(ops.add(residual, branch), self.norm)
        gate = ops.activate(normed, "silu")
        return ops.concat(ops.multiply(gate, normed), gate, branch, view)

    def a_norm_of_groups(self, ops, x, batch):
        residual = ops.columns(x, 0, WIDTH)
        return ops.norm(ops.add(residual, ops.norm(residual, self.halves)), self.halves)

    def another_layers_keys(self, ops, x, batch):
        first, second = ops.columns(x, 0, WIDTH), ops.columns(x, WIDTH, 2 * WIDTH)
        ops.store(first, second, self.attention, self.cache.layer(0), batch)
        ops.store(second, first, self.attention, self.cache.layer(1), batch)
        return ops.attend(first, self.attention, self.cache.layer(0), batch)


LAUNCHES = {
    "llama": "norm matmul rotary segments matmul norm matmul matmul norm",
    "mixture": "matmul route experts experts weighted_sum",
    "gates": "activate activate activate",
    "values_that_are_read_again": "norm norm activate",
    "a_norm_of_groups": "norm norm",
    "another_layers_keys": "rotary rotary rotary segments",
}


def run(ops, name):
    stack, x = ops.compile(getattr(Stacks(ops), name)), randn(3, 2 * WIDTH).to(ops.device)
    return stack(x, ops.stage(make_batch([Span([0], 0, 3)])))


@pytest.fixture
def launched(monkeypatch):
    from triton.runtime.jit import KernelInterface

    names, usual = [], KernelInterface.__getitem__

    def note(kernel, grid):
        names.append(kernel.fn.__name__.removeprefix("_").removesuffix("_kernel"))
        return usual(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", note)
    return names


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_stack_has_these_launches_and_the_references_result(launched, name):
    actual = run(tuned(torch.float32, enforce_eager=True), name)
    assert " ".join(launched) == LAUNCHES[name]
    assert_close(actual, run(reference(torch.float32), name), torch.float32)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_graph_has_the_bits_of_an_eager_step():
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 4}
    graphed, eager = (tuned(enforce_eager=each, **limits) for each in (False, True))
    assert torch.equal(run(graphed, "llama"), run(eager, "llama"))
    assert not graphed.warnings


def test_a_residual_that_is_spent_is_updated_in_place():
    ops, x = tuned(enforce_eager=True), randn(2, WIDTH)
    stacks, given = Stacks(ops), x.to(ops.device, copy=True)
    stack = ops.compile(lambda ops, x, _: ops.norm(ops.add(x, ops.scale(x, 1.0)), stacks.norm))
    stack(given, None)
    assert torch.equal(given.cpu(), 2 * x)
