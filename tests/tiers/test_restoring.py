"""Blocks leave the cache and come back, on the ledger model."""

import asyncio
import random
import shutil
import time

import pytest

from headrace.engine.cache.events import BlockStored
from headrace.engine.errors import AbortedError
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from headrace.engine.tiers import restorer
from tests.engine.ledger import RECURRENT, finish, until
from tests.engine.test_workloads import (
    assert_all_blocks_free,
    calm_engine,
    random_options,
    run_workload,
)
from tests.tiers.support import PARAMS, PROMPT, Gate, answer, ask, push_out, tier

HOST = {"kv_offload_gib": 0.001}
HYBRID = (RECURRENT, 0, RECURRENT, RECURRENT)


@pytest.fixture
async def evicted(open_engine):
    """An engine that has `PROMPT` in its host tier only."""
    engine, model = open_engine(**HOST)
    await ask(engine)
    await push_out(engine)
    model.computed = 0
    return engine, model


def hold_imports(engine):
    return Gate(engine.core.tiers.restorer._device.io, "import_block", free=3)


@pytest.mark.parametrize("layer_windows", [(0,), (5, 0, 5), HYBRID], ids=str)
@pytest.mark.parametrize("seed", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2, 5))])
async def test_random_workload(tiny_llama, open_engine, tmp_path, caplog, seed, layer_windows):
    """Imports dawdle, so that aborts, preemptions and flushes fall in the middle of them."""
    rng, late = random.Random(seed), seed % 2 == 1
    options = random_options(rng, seed) | {"kv_offload_gib": 2e-6, "kv_cache_dir": tmp_path}
    options["state_cache_gib"] *= 6
    engine, model = open_engine(late, {"layer_windows": layer_windows}, **options)
    io, pool, size = (
        engine.core.tiers.restorer._device.io,
        engine.core.cache.pool,
        options["block_size"],
    )
    import_block, importing = io.import_block, set()

    def dawdle(block, row):
        assert block >= pool.total or pool.holders(block) == 1
        importing.add(block)
        time.sleep(0.0003)
        import_block(block, row)
        importing.remove(block)

    def check_step(batch):
        assert importing.isdisjoint((batch.slots.ravel() // size).tolist())

    async def evict_and_flush():
        while True:
            await asyncio.sleep(0.004)
            engine.core.cache.flush(rng.choice("ab"))  # from the device only
            if rng.random() < 0.03:
                engine.flush_cache("b")

    io.import_block, model.backend.before_end = dawdle, check_step
    meddler = asyncio.create_task(evict_and_flush())
    await run_workload(engine, calm_engine(tiny_llama, layer_windows), rng)
    meddler.cancel()
    assert sum(stats.restored_blocks for stats in engine.stats().tiers) > 0
    assert not (importing or caplog.records)


async def test_an_evicted_prompt_comes_back_with_its_scores(evicted, expected):
    engine, model = evicted
    engine.watch_cache((events := []).append)
    result = await ask(engine)
    assert answer(result) == expected
    assert (result.prompt.cached_tokens, model.computed) == (40, 1 + 3)
    stored = [event.token_ids for event in events if isinstance(event, BlockStored)]
    assert stored[:10] == [PROMPT[start : start + 4] for start in range(0, 40, 4)]


async def test_a_window_brings_back_only_the_blocks_that_it_sees(open_engine):
    engine, _ = open_engine(info={"layer_windows": (0, 5)}, **HOST)
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=1)
    cold = await ask(engine, params=params)
    engine.core.cache.pool.flush("")
    warm = await ask(engine, params=params)
    assert (warm.outputs, warm.prompt.cached_tokens) == (cold.outputs, 40)
    assert tier(engine, "host").restored_blocks == 10 + 1


async def test_requests_for_one_prefix_share_a_restore(evicted):
    engine, _ = evicted
    results = await (await engine.submit([[*PROMPT, n] for n in (5, 6, 7)], PARAMS)).results()
    assert [result.prompt.cached_tokens for result in results] == [40] * 3
    assert tier(engine, "host").restored_blocks == 10


async def test_blocks_are_computed_while_that_is_quicker(evicted):
    engine, _ = evicted
    engine.core.tiers.tiers[0].meter.seconds = 0.02  # a slow spell: 2.5 times the cost to compute
    cached = []
    for _ in range(6):
        cached.append((await ask(engine)).prompt.cached_tokens)
        await push_out(engine)
    assert (cached[0], cached[-1]) == (0, 40)


async def test_admission_counts_on_the_tiers(evicted):
    engine, _ = evicted
    restored = await engine.submit([PROMPT], PARAMS)
    await restored.results()
    cold = await engine.submit([PROMPT[::-1]], PARAMS)
    await cold.results()
    assert restored.predicted_wait < cold.predicted_wait / 2


async def test_steps_go_on_during_a_restore_and_an_abort_loses_no_block(evicted, expected):
    engine, _ = evicted
    gate = hold_imports(engine)
    generation = await engine.submit([PROMPT], PARAMS)
    await until(gate.reached.is_set)
    assert (await finish(engine.submit([[7, 8]], PARAMS))).outputs[0].finish_reason == "length"
    generation.abort()
    with pytest.raises(AbortedError):
        await generation.results()
    assert engine.stats().used_blocks == 10  # the thread may still write to them
    gate.open()
    await engine.idle()
    assert_all_blocks_free(engine)
    assert answer(await ask(engine)) == expected


async def test_steps_go_on_while_a_write_hangs(open_engine, expected):
    engine, _ = open_engine(**HOST)
    gate = Gate(engine.core.tiers.restorer._device.io, "export_block")
    await finish(engine.submit([PROMPT], PARAMS))
    await until(gate.reached.is_set)
    await finish(engine.submit([[9] * 60], PARAMS))  # overwrites the block that is being copied
    gate.open()
    await engine.idle()
    result = await ask(engine)
    assert (answer(result), result.prompt.cached_tokens) == (expected, 0)
    assert tier(engine, "host").saved_blocks == 15 + 11


async def test_a_restore_that_hangs_is_given_up(open_engine, expected, monkeypatch):
    monkeypatch.setattr(restorer, "_LEAST_TIMEOUT", -0.1)
    engine, _ = open_engine(kv_cache_tokens=128, **HOST)
    await ask(engine)
    engine.core.cache.pool.flush("")
    gate = hold_imports(engine)
    assert answer(await finish(engine.submit([PROMPT], PARAMS))) == expected
    gate.open()
    await engine.idle()
    assert_all_blocks_free(engine)


def test_a_blocking_call_does_not_wait_for_a_restore_that_hangs(open_engine, expected, monkeypatch):
    monkeypatch.setattr(restorer, "_LEAST_TIMEOUT", 0.1)
    engine, _ = open_engine(kv_cache_tokens=128, **HOST)
    engine.generate([PROMPT], PARAMS)
    engine.core.tiers.tiers[0].written().result()
    engine.core.cache.pool.flush("")
    gate = hold_imports(engine)
    assert answer(engine.generate([PROMPT], PARAMS)[0]) == expected
    assert engine.core.tiers.restorer.pending
    gate.open()


async def test_a_flush_during_a_restore_leaves_nothing(evicted, expected):
    engine, _ = evicted
    gate = hold_imports(engine)
    generation = await engine.submit([PROMPT], PARAMS)
    await until(gate.reached.is_set)
    engine.flush_cache()
    gate.open()
    (result,) = await generation.results()
    assert (answer(result), result.prompt.cached_tokens) == (expected, 0)


async def test_keys_and_salts_share_nothing(evicted):
    engine, _ = evicted
    salted = SamplingParams(max_tokens=1, cache_salt="pepper")
    assert (await ask(engine, caller=Caller("bob"))).prompt.cached_tokens == 0
    assert (await ask(engine, params=salted)).prompt.cached_tokens == 0
    assert (await ask(engine)).prompt.cached_tokens == 40


async def test_a_full_tier_keeps_the_start_of_a_prompt(open_engine):
    engine, _ = open_engine(kv_offload_gib=6.5 * 64 / 2**30)  # a block has 64 bytes
    await ask(engine)
    engine.core.cache.pool.flush("")
    assert (await ask(engine)).prompt.cached_tokens == 6 * 4
    assert "The host tier adds little" in engine.warnings[-1]


async def test_a_recurrent_state_comes_back_with_its_blocks(open_engine, tmp_path, tiny_llama):
    """From a prompt whose reply never ended, and from the end of a reply."""
    info, calm = {"layer_windows": HYBRID}, calm_engine(tiny_llama, HYBRID)
    engine, model = open_engine(info=info, kv_cache_dir=tmp_path, block_size=1)
    assert engine.core.runner.block_io().state_pieces == 2
    gate = Gate(model, "forward", free=2)
    generation = await engine.submit([PROMPT], PARAMS)
    await until(lambda: gate.reached.is_set() and tier(engine, "disk").saved_blocks >= 41 + 2 * 2)
    crashed = shutil.copytree(tmp_path, tmp_path.with_suffix(".crashed"))
    gate.open()
    next_turn = PROMPT + (await generation.results())[0].outputs[0].token_ids + [7]
    engine.close()

    for folder, prompt, cached in ((crashed, PROMPT, 40), (tmp_path, next_turn, 44)):
        result = await ask(open_engine(info=info, kv_cache_dir=folder, block_size=1)[0], prompt)
        assert answer(result) == answer(await ask(calm, prompt))
        assert result.prompt.cached_tokens == cached
