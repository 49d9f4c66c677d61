"""More adapters than slots. Steps are priced by hand, so nothing here depends on speed."""

import asyncio
import random
from dataclasses import replace

import pytest

from headrace.engine.errors import AbortedError, GenerationError, OverloadedError
from headrace.engine.inputs import Caller
from headrace.engine.models.lora_targets import AdaptedLinears
from headrace.engine.params import SamplingParams
from tests.engine.ledger import FixedCost, finish, until
from tests.engine.test_workloads import assert_all_blocks_free, random_request
from tests.models.checks import start

A, B, C = "all", "attention", "patterns"
STEP = 0.01  # seconds, as `FixedCost` has it


@pytest.fixture
def engine_with(tiny_llama, adapters):
    def build(slots, **options):
        usual = {"lora_modules": adapters, "cost": FixedCost(), "kv_cache_tokens": 8192}
        return start(tiny_llama, max_loras=slots, **usual | options)

    return build


def submit(engine, adapter, tokens, **caller):
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=1, logprobs=0, adapter=adapter)
    return engine.submit([[5, 6, 7]], params, Caller(**caller))


async def running(engine, adapter, tokens, **caller):
    await (generation := await submit(engine, adapter, tokens, **caller)).started()
    return generation


async def test_an_adapter_that_is_never_idle_starves_no_other(engine_with):
    engine, served = engine_with(1), []

    async def client(adapter, requests, tokens):
        for _ in range(requests):
            await finish(submit(engine, adapter, tokens))
            served.append(adapter)

    busy = [asyncio.create_task(client(A, 12, tokens)) for tokens in (7, 11, 13)]
    await until(lambda: served)
    await asyncio.gather(client(B, 1, 3), client(C, 1, 3), *busy)
    assert max(served.index(B), served.index(C)) < 10


async def test_a_turn_serves_all_who_waited_for_it_and_holds_up_no_base_request(engine_with):
    engine = engine_with(1)
    first = await running(engine, A, 1000)
    waiting = [await submit(engine, adapter, 10) for adapter in [B, C] * 20]
    await finish(submit(engine, None, 5))
    assert engine.stats().waiting == 40 and first.ended_at is None
    digests = {name: each.digest for name, each in engine.adapters.loaded.items()}
    assert engine.stats().running_adapters == (digests[A],)
    assert engine.stats().waiting_adapters == (digests[B], digests[C])
    first.abort()
    steps = engine.stats().steps
    await asyncio.gather(*(generation.results() for generation in waiting))
    assert engine.stats().steps - steps < 30


async def test_the_wait_for_a_slot_is_predicted_or_refused_at_once(engine_with):
    engine = engine_with(2)
    await running(engine, A, 900)
    await running(engine, B, 300)
    assert (await submit(engine, A, 5)).predicted_wait < 10 * STEP
    with pytest.raises(OverloadedError, match="the limit is 1 s"):
        await submit(engine, C, 5, max_wait=1)
    began, third = engine.stats().steps, await submit(engine, C, 100)
    behind = [await submit(engine, adapter, 5) for adapter in (A, B, None)]
    await asyncio.sleep(0)
    for generation in (third, behind[2]):
        assert generation.predicted_wait < 3.4
    await third.started()
    assert third.predicted_wait == pytest.approx((engine.stats().steps - began) * STEP, rel=0.15)
    assert behind[2].predicted_wait < 10 * STEP
    engine.close()


async def test_a_request_behind_the_line_is_told_of_its_wait(engine_with):
    engine = engine_with(1)
    await running(engine, A, 200)
    await submit(engine, B, 100)
    steps = engine.stats().steps
    await until(lambda: engine.stats().steps > steps + 1)
    began, last = engine.stats().steps, await submit(engine, A, 5)
    await last.started()
    assert engine.stats().steps - began > 250
    assert last.predicted_wait == pytest.approx((engine.stats().steps - began) * STEP, rel=0.15)


@pytest.mark.parametrize(
    ("slots", "holder"), [(1, {"background": True}), (2, {"tenant": "greedy"})], ids=str
)
async def test_background_work_and_a_key_with_every_slot_give_way(engine_with, slots, holder):
    engine = engine_with(slots)
    long = [await running(engine, adapter, 200, **holder) for adapter in [A, B][:slots]]
    await finish(submit(engine, C, 5, max_wait=0.5))
    assert engine.stats().preemptions == 1 and all(each.ended_at is None for each in long)
    (resumed,) = await long[0].results()
    assert resumed.outputs == (await finish(submit(engine, A, 200))).outputs
    engine.close()


async def test_a_load_that_fails_leaves_no_slot_half_written(engine_with, monkeypatch):
    engine = engine_with(1)
    expected = await finish(submit(engine, A, 5))
    await finish(submit(engine, B, 5))
    with monkeypatch.context() as patch, pytest.raises(GenerationError):
        patch.setattr(AdaptedLinears, "load", lambda *_: 1 / 0)
        await finish(submit(engine, A, 5))
    assert (await finish(submit(engine, A, 5))).outputs == expected.outputs


@pytest.mark.parametrize("seed", range(4))
async def test_a_random_workload_loses_nothing_and_changes_no_answer(engine_with, seed):
    rng, calm = random.Random(seed), engine_with(3, enable_prefix_caching=False)
    engine = engine_with(1 + seed % 2, max_num_seqs=rng.choice([3, 8]), kv_cache_tokens=256)
    stems = [rng.choices(range(3, 250), k=40) for _ in range(2)]

    async def client(prompt, params, caller, delay, leaves):
        await asyncio.sleep(delay)
        generation = await engine.submit([prompt], params, caller)
        if leaves:
            await asyncio.sleep(delay / 10)
            generation.abort()
        try:
            return (await generation.results())[0]
        except AbortedError:
            assert leaves

    requests = [random_request(rng, stems) for _ in range(40)]
    requests = [(p, replace(each, adapter=rng.choice([None, A, B, C]))) for p, each in requests]
    callers = [
        Caller(rng.choice("ab"), priority=rng.randint(0, 1), background=rng.random() < 0.2)
        for _ in requests
    ]
    results = await asyncio.gather(
        *(
            client(*request, caller, rng.random() / 20, rng.random() < 0.2)
            for request, caller in zip(requests, callers, strict=True)
        )
    )
    await engine.idle()
    assert_all_blocks_free(engine)
    assert engine.stats().running_adapters == engine.stats().waiting_adapters == ()
    assert sum(map(bool, results)) > 25
    for (prompt, params), result in zip(requests, results, strict=True):
        if result:
            assert result.outputs == (await finish(calm.submit([prompt], params))).outputs
