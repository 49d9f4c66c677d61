"""Background work runs in spare capacity: it gives way, is never refused, and loses nothing."""

import asyncio
import random

import pytest

from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from tests.engine.ledger import FixedCost, finish, ledger_engine, until
from tests.engine.test_workloads import (
    assert_all_blocks_free,
    calm_engine,
    random_options,
    random_request,
)

BACKGROUND = Caller(background=True)


def tokens(count):
    return SamplingParams(max_tokens=count, ignore_eos=True)


async def test_it_is_never_refused_and_does_not_count_against_live_requests(tiny_llama):
    options = {"max_num_seqs": 2, "max_queued_requests": 0, "max_wait": 1e-3}
    engine, _ = ledger_engine(tiny_llama, cost=FixedCost(), **options)
    first = await engine.submit([[4] * 20], tokens(30))
    batch = [await engine.submit([[5 + i] * 20], tokens(30), BACKGROUND) for i in range(8)]
    await first.results()
    await until(lambda: batch[1].generated_tokens)
    live = await engine.submit([[99] * 20, [98] * 20], tokens(30))
    assert live.predicted_wait < 0.1
    await live.results()
    assert engine.stats().preemptions
    assert sum(generation.ended_at is None for generation in batch) >= 6
    for generation in batch:
        await generation.results()
        assert generation.generated_tokens == 30


async def test_it_stretches_live_steps_by_a_fifth_and_still_advances(tiny_llama):
    cost = FixedCost(step=0.01, token=0.001)
    engine, _ = ledger_engine(tiny_llama, cost=cost, max_num_seqs=64)
    seconds = []
    cost.learns, cost.learn = True, lambda work, _: seconds.append(cost.seconds(work))
    await finish(engine.submit([[4]], tokens(100)))
    alone = sum(seconds)
    seconds.clear()
    live = await engine.submit([[4]], tokens(100))
    batch = await engine.submit([[5 + i] * 20 for i in range(60)], tokens(20), BACKGROUND)
    await live.results()
    assert 1.1 * alone < sum(seconds[:100]) < 1.22 * alone
    assert batch.generated_tokens > 100
    engine.close()


async def test_alone_it_takes_as_few_steps_as_live_work(tiny_llama):
    steps = []
    for caller in (Caller(), BACKGROUND):
        engine, _ = ledger_engine(tiny_llama, cost=FixedCost(), max_num_seqs=8)
        await (await engine.submit([[5 + i] * 20 for i in range(30)], tokens(9), caller)).results()
        steps.append(engine.stats().steps)
    assert steps[0] == steps[1]


@pytest.mark.parametrize("seed", range(12))
async def test_a_random_mix_changes_no_answer_and_loses_no_block(tiny_llama, seed):
    rng = random.Random(seed)
    engine, _ = ledger_engine(tiny_llama, seed % 2 == 1, **random_options(rng, seed))
    stems = [rng.choices(range(3, 250), k=20) for _ in range(3)]
    requests = [random_request(rng, stems) for _ in range(30)]

    async def client(prompt, params, caller, delay):
        await until(lambda: engine.stats().steps >= delay or not engine.core.loop.busy)
        return await finish(engine.submit([prompt], params, caller))

    callers = [Caller(rng.choice("ab"), background=rng.random() < 0.7) for _ in requests]
    results = await asyncio.gather(
        *(
            client(*request, caller, 0 if caller.background else rng.randint(1, 60))
            for request, caller in zip(requests, callers, strict=True)
        )
    )
    await engine.idle()
    assert_all_blocks_free(engine)
    for (prompt, params), result in zip(requests, results, strict=True):
        alone = await finish(calm_engine(tiny_llama).submit([prompt], params))
        assert result.outputs == alone.outputs
