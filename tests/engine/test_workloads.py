"""Seeded random workloads on tiny blocks: nothing is lost, and load changes no answer."""

import asyncio
import random
from collections import Counter
from functools import cache, partial
from itertools import product

import pytest

from headrace.engine.errors import AbortedError
from headrace.engine.frontend.generation import Observer
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from tests.engine.ledger import (
    RECURRENT,
    engine_in_a_child,
    finish,
    ledger_engine,
    load_ledger,
    until,
)


class Endings(Observer):
    def __init__(self):
        self.count = Counter()

    def ended(self, generation):
        self.count[generation] += 1


@cache
def calm_engine(folder, layer_windows=(0,)):
    info = {"layer_windows": layer_windows}
    return ledger_engine(folder, info=info, enable_prefix_caching=False)[0]


@pytest.fixture
def calm(tiny_llama):
    return calm_engine(tiny_llama)


def random_request(rng, stems):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(1, len(stem))] + rng.choices(range(3, 250), k=rng.randint(0, 6))
    options = {"max_tokens": rng.choice([0, 1, 2, 7, 14]), "seed": rng.randrange(9), "logprobs": 2}
    options |= rng.choice([{}, {}, {"prompt_logprobs": 1}, {"stop": ["a", "e", "1"]}])
    options |= rng.choice([{}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}])
    options |= rng.choice(
        [
            {"temperature": 0},
            {"temperature": 0},
            {"temperature": 1.0, "top_k": 20},
            {"n": rng.randint(2, 6)},
            {"n": 2, "best_of": 3},
            {"n": 3, "use_beam_search": True},
        ]
    )
    return prompt, SamplingParams(**options)


def assert_all_blocks_free(engine):
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    if core := getattr(engine, "core", None):
        blocks = range(core.cache.pool.total)
        assert not any(map(core.cache.pool.holders, blocks))
        assert sorted(core.cache.pool.free_blocks()) == list(blocks)
        if states := core.cache.states:
            assert states.pool.free == states.pool.total


def random_options(rng, seed):
    return {
        "block_size": rng.choice([1, 2, 4]),
        "kv_cache_tokens": rng.choice([132, 160]),
        "max_num_seqs": rng.choice([3, 4, 12]),
        "max_num_batched_tokens": rng.choice([12, 40]),
        "speculative": "ngram" if seed % 3 == 0 else None,
        "enable_prefix_caching": seed != 4,
        "state_cache_gib": [1, 3, 6, 100, 1000][seed % 5] * 8 / 2**30,  # a state has 8 bytes
    }


@pytest.mark.parametrize(
    ("seed", "layer_windows"),
    [
        *product(range(12), [(0,), (5, 0, 5), (7,)]),
        *product(range(4), [(RECURRENT, 0)]),
        *(pytest.param(seed, (RECURRENT, 5, 0), marks=pytest.mark.slow) for seed in range(4, 16)),
    ],
    ids=str,
)
async def test_random_workload(tiny_llama, seed, layer_windows):
    rng, info = random.Random(seed), {"layer_windows": layer_windows}
    engine, model = ledger_engine(tiny_llama, seed % 2 == 1, info, **random_options(rng, seed))
    if seed % 2:

        def check_blocks_are_held(batch):
            blocks = batch.slots.ravel() // engine.limits.block_size
            assert all(map(engine.core.cache.pool.holders, blocks))

        model.backend.before_end = check_blocks_are_held
    await run_workload(engine, calm_engine(tiny_llama, layer_windows), rng)


@pytest.mark.parametrize(("seed", "layer_windows"), [(2, (0,)), (3, (5, 0, 5, RECURRENT))], ids=str)
@pytest.mark.slow
async def test_random_workloads_in_a_child_process(tiny_llama, seed, layer_windows):
    rng, load = random.Random(seed), partial(load_ledger, seed % 2 == 1, layer_windows)
    async with engine_in_a_child(tiny_llama, load, **random_options(rng, seed)) as engine:
        for _ in range(4):
            await run_workload(engine, calm_engine(tiny_llama, layer_windows), rng)


async def run_workload(engine, calm, rng):
    engine.observe(endings := Endings())
    first_step = engine.stats().steps

    def is_due(step):
        stats = engine.stats()
        return stats.steps >= first_step + step or not (stats.running or stats.waiting)

    stems = [rng.choices(range(3, 250), k=20) for _ in range(3)]

    async def client(prompt, params, caller, delay, patience):
        await until(lambda: is_due(delay))
        generation = await engine.submit([prompt], params, caller)
        if patience is not None:
            steps = engine.stats().steps + patience
            await until(lambda: engine.stats().steps >= steps or generation.ended_at)
            generation.abort()
        try:
            return (await generation.results())[0]
        except AbortedError:
            assert patience is not None
            return None

    requests = [random_request(rng, stems) for _ in range(30)]
    results = await asyncio.gather(
        *(
            client(
                *request,
                Caller(tenant := rng.choice("ab"), 1 + (tenant == "a"), rng.randint(0, 1)),
                delay=rng.randint(0, 40),
                patience=rng.choice([None, None, None, rng.randint(0, 12)]),
            )
            for request in requests
        )
    )
    await engine.idle()

    assert list(endings.count.values()) == [1] * len(requests)
    assert_all_blocks_free(engine)
    assert sum(result is not None for result in results) >= 15
    for (prompt, params), result in zip(requests, results, strict=True):
        if result is not None:
            alone = await finish(calm.submit([prompt], params))
            assert result.outputs == alone.outputs
            assert result.prompt.logprobs == alone.prompt.logprobs
            assert len(result.outputs) == params.n


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("beams", [False, True])
async def test_preemption_changes_no_answer(tiny_llama, calm, late, beams):
    engine, _ = ledger_engine(tiny_llama, late, kv_cache_tokens=100)
    params = SamplingParams(n=2, use_beam_search=beams, seed=1, max_tokens=30, ignore_eos=True)
    prompts = [[10 + i] * 9 for i in range(5)]
    results = await (await engine.submit(prompts, params)).results()
    expected = await (await calm.submit(prompts, params)).results()
    assert engine.stats().preemptions > 0
    assert [r.outputs[0].index for r in results] == [0, 2, 4, 6, 8]
    assert [r.outputs for r in results] == [r.outputs for r in expected]


async def test_next_step_is_launched_before_its_token_is_known(tiny_llama, calm):
    engine, model = ledger_engine(tiny_llama, late=True)
    params = SamplingParams(seed=3, max_tokens=20, ignore_eos=True, presence_penalty=1, logprobs=0)
    result = await finish(engine.submit([[5, 6, 7]], params))
    assert result.outputs == (await finish(calm.submit([[5, 6, 7]], params))).outputs
    assert model.backend.most_in_flight == 2
    assert model.backend.pending_tokens == 19
    assert model.computed == 3 + 19


@pytest.mark.parametrize("late", [False, True])
async def test_abort_stops_work_at_once_and_frees_blocks_after_the_step(tiny_llama, late):
    engine, model = ledger_engine(tiny_llama, late)
    generation = await engine.submit([[5] * 10], SamplingParams(max_tokens=400, ignore_eos=True))
    await generation.started()
    model.gate.clear()
    await asyncio.sleep(0.02)
    generation.abort()
    assert engine.stats().running == 0
    assert engine.stats().used_blocks > 0
    computed = model.computed
    model.gate.set()
    await engine.idle()
    assert model.computed <= computed + 1
    assert_all_blocks_free(engine)
