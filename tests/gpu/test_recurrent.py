"""Convolutions, Mamba-2's scan and the gated delta rule: against the reference, and themselves."""

from functools import partial

import pytest
import torch

from headrace.engine.backends.cuda.self_check import MismatchError
from headrace.engine.backends.delta_check import random_delta
from headrace.engine.backends.layers import Convolution, SelectiveScan
from tests.delta import SLOTS, STEPS, state_batch
from tests.gpu.support import INTERPRETED, assert_close, randn, reference, tuned
from tests.gpu.test_startup import checking, wrap

pytestmark = pytest.mark.gpu

FEW_GRAPHS = {"max_num_seqs": 5, "max_num_batched_tokens": 16}


# Each of the next three gives the operation, its layer, and the widths of its inputs.
def convolution(taps, channels, device, *, biased=False):
    bias = randn(channels, seed=1).to(device) if biased else None
    return "convolve", Convolution(randn(taps, channels).to(device), bias, biased), [channels]


def scan(heads, head_dim, groups, state_dim, device):
    rate, bias, skip = randn(3, heads).to(device)
    layer = SelectiveScan(heads, head_dim, groups, state_dim, rate.exp(), bias, skip, (0.2, 1.5))
    return "selective_scan", layer, [layer.inputs, heads]


def delta(key_heads, heads, key_dim, value_dim, device):
    layer = random_delta(device, key_heads, heads, key_dim, value_dim)
    return "gated_delta", layer, [layer.inputs]


LAYERS = {
    "two taps": partial(convolution, 2, 5),
    "four taps": partial(convolution, 4, 260, biased=True),
    "scan": partial(scan, 4, 3, 2, 6),
    "delta": partial(delta, 1, 2, 6, 7),
}
if not INTERPRETED:
    LAYERS |= {
        "uneven scan": partial(scan, 6, 20, 3, 24),
        "uneven delta": partial(delta, 2, 6, 24, 20),
        "large scan": partial(scan, 64, 64, 8, 128),
        "large delta": partial(delta, 16, 32, 128, 128),
    }
every_layer = pytest.mark.parametrize("name", LAYERS)


def run(ops, name, steps, slots=SLOTS):
    """The results and the states. A token's inputs depend only on how many came before it."""
    operation, layer, widths = LAYERS[name](ops.device)
    memory = torch.full((slots, 3 + layer.state_size + 2), torch.nan, device=ops.device)
    bounds = torch.tensor([1, *widths]).cumsum(0).tolist()

    def stack(ops, x, batch):
        inputs = [ops.columns(x, *bounds[i : i + 2]) for i in range(len(widths))]
        return getattr(ops, operation)(*inputs, layer, memory[:, 3:-2], batch)

    compiled, results, x = ops.compile(stack), [], randn(32, 3 + sum(widths)).to(ops.device)
    for sequences, saves in steps:
        batch = state_batch(sequences, saves)
        own, x = x[: len(batch.token_ids)].clone(), x[len(batch.token_ids) :]
        results.append(compiled(own, ops.stage(batch)).to("cpu", torch.float32, copy=True))
    assert memory[:, :3].isnan().all() and memory[:, -2:].isnan().all()
    return torch.cat(results), memory[:, 3:-2]


@every_layer
def test_matches_the_reference_and_padding_changes_nothing(name):
    eager, _ = run(tuned(torch.float32, enforce_eager=True), name, STEPS)
    assert_close(eager, run(reference(torch.float32), name, STEPS)[0], torch.float32)
    graphed = tuned(torch.float32, **FEW_GRAPHS)
    replayed, states = run(graphed, name, STEPS)
    assert torch.equal(replayed, eager)
    assert states[-1].isnan().all() and not states[:-1].isnan().any()
    assert not graphed.warnings


@every_layer
def test_chunks_and_neighbours_change_no_bit(name):
    ops = tuned(enforce_eager=True)
    whole, _ = run(ops, name, [([(0, 0, 6)], {})])
    chunks = [([(0, 0, 1)], {}), ([(0, 1, 2)], {1: 3}), ([(3, 3, 3), (0, 0, 2)], {})]
    assert torch.equal(run(ops, name, chunks)[0][:6], whole)


@pytest.mark.parametrize(
    "name", ["two taps", *(pytest.param(n, marks=pytest.mark.slow) for n in ("scan", "delta"))]
)
def test_a_new_shape_is_checked_before_it_serves(monkeypatch, name):
    """With graphs, whose recording catches every error."""
    steps, operation = [([(0, 0, 1)], {})], LAYERS[name]("cpu")[0]
    run(checking(**FEW_GRAPHS), name, steps)
    wrap(monkeypatch, "operations", operation, lambda kernel, *given: kernel(*given) * 1.1)
    with pytest.raises(MismatchError, match=f"{operation} differs from the reference"):
        run(checking(**FEW_GRAPHS), name, steps)


def test_bits_that_depend_on_the_chunks_are_noticed(monkeypatch):
    def convolve(kernel, x, *rest):
        return kernel(x, *rest) * (1.004 if len(x) == 1 else 1)

    wrap(monkeypatch, "operations", "convolve", convolve)
    with pytest.raises(MismatchError, match="the bits of convolve depend on its chunks"):
        run(checking(enforce_eager=True), "two taps", [([(0, 0, 1)], {})])
