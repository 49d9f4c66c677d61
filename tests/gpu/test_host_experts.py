"""A mixture with some layers' experts in host memory. It needs the native CPU kernels."""

from dataclasses import replace

import pytest
import torch

from headrace.engine.backends.cuda.host_experts import HostExperts, overlapped
from headrace.engine.backends.recording import Recording
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.frontend.engine import Engine
from headrace.engine.models import placement
from headrace.engine.models.blocks.experts import Experts
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from tests.architectures import save_case
from tests.experts import random_experts
from tests.gpu.support import Span, assert_close, make_batch, randn, reference, tuned
from tests.gpu.test_architectures import GREEDY, LIMITS
from tests.models.checks import assert_agrees, logprobs_of, random_ids

pytest.importorskip("headrace.engine.backends.cpu._native")
pytestmark = pytest.mark.gpu

FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}


def layer(ops, pack, *, shared):
    router, each = random_experts(32, 16, 4, 2)
    router, experts, linear = ops.pack_router(router), pack(each, "silu"), ops.pack(randn(32, 32))

    def stack(ops, x, batch):
        beside = ops.linear(x, linear) if shared else x
        return ops.add(beside, ops.mix_experts(x, ops.route(x, router), experts))

    return stack, experts


def test_the_card_runs_a_shared_expert_while_the_host_has_the_others():
    ops = tuned()
    recording = overlapped(Recording.of(layer(ops, ops.pack_host_experts, shared=True)[0]))
    order = ["route", "send_to_host", "linear", "collect_from_host", "add"]
    assert [call.operation for call in recording.calls] == order


@pytest.mark.parametrize("shared", [False, True])
def test_graphs_cover_the_parts_between_and_the_host_gets_no_padding(shared):
    ops, oracle = tuned(torch.float32, max_num_seqs=4), reference(torch.float32)
    stack, experts = layer(ops, ops.pack_host_experts, shared=shared)
    expected, compiled = layer(oracle, oracle.pack_experts, shared=shared)[0], ops.compile(stack)
    host, rows = experts.host.backend, []
    mix = host.mix_experts
    host.mix_experts = lambda x, *rest: rows.append(len(x)) or mix(x, *rest)
    for count in (4, 3, 4):
        x, batch = randn(count, 32, seed=len(rows)), ops.stage(make_batch([Span([0], 0)] * count))
        rows.clear()
        assert_close(compiled(x.to(ops.device), batch), expected(oracle, x, None), torch.float32)
    assert (batch.bucket.tokens, ops.warnings) == (4, ())
    compiled(x[:3].to(ops.device), ops.stage(make_batch([Span([0], 0)] * 3)))
    assert rows == [4, 3]


def load(folder, card=1 << 40, **options):
    ops = tuned(torch.float32, **LIMITS)
    ops.card_memory = lambda: card
    return load_model(EngineOptions(model=str(folder), **options), ops)


def on_host(model):
    blocks = [block for _, block in model.plan.named_blocks() if isinstance(block, Experts)]
    return [isinstance(block.experts, HostExperts) for block in blocks]


@pytest.mark.slow
def test_half_on_the_host_matches_transformers_and_keeps_its_answer(tmp_path):
    oracle = logprobs_of(save_case(tmp_path, "qwen3.5-moe", **FOUR_LAYERS))
    model, drawn = load(tmp_path, n_cpu_moe=2), replace(GREEDY, temperature=1, seed=1)
    assert on_host(model) == [True, True, False, False]
    with Engine(model, kv_cache_tokens=64, **LIMITS) as engine:
        assert engine.backend.placement.startswith("those of 2 layers in host memory")
        other, among_others = engine.generate([random_ids(2, seed=1), random_ids(10)], GREEDY)
        (warm,) = engine.generate([random_ids(10)], GREEDY)
        (alone,) = engine.generate([random_ids(2, seed=1)], GREEDY)
        draws = [engine.generate([[7]] * count, drawn)[0] for count in (1, 2)]
    for result in (other, among_others):
        assert_agrees(result, oracle)
    assert warm.prompt.cached_tokens == 8
    for one, another in ((warm, among_others), (alone, other), draws):
        assert one.prompt.logprobs == another.prompt.logprobs
        assert one.outputs[0].logprobs == another.outputs[0].logprobs


@pytest.mark.parametrize(("case", "layers"), [("qwen3.5-moe", 3), ("granite-moe", 2)])
def test_a_card_that_lacks_one_byte_gives_one_layer_up(tmp_path, monkeypatch, case, layers):
    weights = 4 * sum(each.numel() for each in save_case(tmp_path, case).parameters())
    monkeypatch.setattr(placement, "room_to_work", lambda *_: 0)
    for card, count in ((weights, 0), (weights - 1, 1)):
        assert on_host(load(tmp_path, card)) == [True] * count + [False] * (layers - count)


def test_a_mixture_that_fits_in_no_way_is_refused_before_its_weights_are_read(
    tmp_path, monkeypatch
):
    save_case(tmp_path, "granite-moe")
    monkeypatch.delattr(Checkpoint, "tensors")  # which would download them
    with pytest.raises(StartupError, match=r"2 of its 2 layers .* on the GPU, which has 1\.0"):
        load(tmp_path, card=1 << 30)
