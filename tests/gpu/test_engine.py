"""The whole engine on this backend."""

import gc
import weakref

import pytest
import torch

from headrace.engine.frontend.engine import Engine
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from tests.gpu.support import DEVICE, hardware_only, reference, tuned

pytestmark = pytest.mark.gpu

SMALL = {"max_model_len": 16, "max_num_batched_tokens": 8, "kv_cache_tokens": 256}


def test_the_engine_generates_the_references_tokens(tiny_model):
    prompts = [[5, 80, 33, 9, 150, 61, 7, 200, 41], [90], [17, 4]]
    drawn = SamplingParams(
        max_tokens=4, ignore_eos=True, seed=1, top_p=0.9, repetition_penalty=1.5, logprobs=1
    )
    results = []
    for backend in (tuned(torch.float32), reference(torch.float32)):
        with Engine(load_model(EngineOptions(model=tiny_model), backend), **SMALL) as engine:
            greedy = engine.generate(prompts, SamplingParams(max_tokens=4, temperature=0))
            results.append([r.outputs[0] for r in greedy + engine.generate(prompts[1:2], drawn)])
    actual, expected = results
    assert [output.token_ids for output in actual] == [output.token_ids for output in expected]
    logprobs = [[entry.logprob for entry in outputs[-1].logprobs] for outputs in results]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_the_trial_steps_caches_are_freed_and_counted(tiny_model, monkeypatch):
    ops, caches, seen = tuned(torch.float32, enforce_eager=True), [], []
    allocate = ops.allocate_cache

    def allocate_and_note(*sizes):
        cache = allocate(*sizes)
        caches.append((weakref.ref(cache), cache.data.nbytes))
        return cache

    def budget(largest_step):
        own_bytes = largest_step()
        gc.collect()
        seen.extend([caches[0][0](), own_bytes / caches[0][1]])
        return 1 << 30, 1 << 30

    ops.allocate_cache, ops.cache_budget = allocate_and_note, budget
    monkeypatch.setattr("headrace.engine.core.startup.calibrate", lambda *_: None)
    monkeypatch.setattr("headrace.engine.core.trial_steps.SCORING_ROWS", 1)
    Engine(load_model(EngineOptions(model=tiny_model), ops), max_num_seqs=1, **SMALL).close()
    assert seen == [None, 2]  # a token's final state is as large as its keys and values here


@hardware_only
def test_the_cache_budget_leaves_room_for_the_largest_step():
    ops, step_bytes = tuned(gpu_memory_utilization=0.8), 1 << 30

    def step():
        torch.empty(step_bytes, dtype=torch.uint8, device=DEVICE)
        return 0

    budget, most = ops.cache_budget(step)
    assert ops.cache_budget(lambda: 0)[0] - budget == pytest.approx(step_bytes, rel=0.05)
    cache = torch.empty(budget, dtype=torch.uint8, device=DEVICE)
    step()
    assert budget <= most
    assert torch.cuda.memory_reserved(DEVICE) <= 0.8 * torch.cuda.mem_get_info(DEVICE)[1]
    del cache
    torch.cuda.empty_cache()
