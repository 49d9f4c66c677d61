"""Refusals and fairness. Steps are held or priced by hand, so nothing here depends on speed."""

import asyncio
import heapq
import random
from collections import Counter

import numpy as np
import pytest

from headrace.engine.errors import InvalidRequestError, OverloadedError
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.admission import _steps_until_room
from headrace.engine.scheduling.cost import CostModel, Work
from tests.engine.ledger import FixedCost, Ledger, finish, ledger_engine, until


def tokens(count, **more):
    return SamplingParams(max_tokens=count, ignore_eos=True, **more)


def priced(folder, **options):
    """An engine that believes in 10 ms a step and 1 ms a token, and learns nothing."""
    return ledger_engine(folder, cost=FixedCost(), **options)


async def test_an_idle_engine_never_refuses_for_load(tiny_llama):
    engine, _ = priced(tiny_llama, max_wait=1e-9, max_queued_requests=0, max_num_seqs=1)
    await engine.check_capacity()
    assert len((await finish(engine.submit([[5] * 300], tokens(2, n=4)))).outputs) == 4


async def test_the_wait_is_predicted_from_the_work_ahead(tiny_llama):
    engine, _ = priced(tiny_llama, max_num_seqs=1)
    waits = [(await engine.submit([[5 + i] * 100], tokens(50))).predicted_wait for i in range(3)]
    each = 100 * 0.001 + 50 * 0.01
    assert waits == pytest.approx([0.11, 0.11 + each, 0.11 + 2 * each], rel=0.05)
    with pytest.raises(OverloadedError, match="the limit is 1 s") as refusal:
        await engine.submit([[9] * 100], tokens(50), Caller(max_wait=1))
    assert refusal.value.reason == "predicted_wait"
    assert 1 < refusal.value.retry_after < 3
    urgent = await engine.submit([[9] * 100], tokens(50), Caller(priority=-1, max_wait=1))
    assert urgent.predicted_wait < 0.2
    engine.close()


async def test_a_cached_or_coming_prefix_shortens_the_predicted_wait(tiny_llama):
    engine, _ = priced(tiny_llama)
    cold = await engine.submit([[5] * 400], tokens(1))
    together = await engine.submit([[5] * 400], tokens(1))
    await together.results()
    warm = await engine.submit([[5] * 400], tokens(1))
    assert together.predicted_wait < cold.predicted_wait * 1.1
    assert warm.predicted_wait < cold.predicted_wait / 10
    await warm.results()


async def test_successive_refusals_are_invited_back_in_turn(tiny_llama):
    engine, _ = priced(tiny_llama, max_num_seqs=1, max_queued_requests=0)
    await engine.submit([[5] * 100], tokens(100))
    hints = []
    for _ in range(5):
        with pytest.raises(OverloadedError, match="queue is full") as refusal:
            await engine.check_capacity()
        hints.append(refusal.value.retry_after)
    assert hints == sorted(hints)
    assert hints[-1] > 4 * 1.1
    engine.close()


async def test_a_request_counts_as_its_sequences(tiny_llama):
    engine, _ = priced(tiny_llama, max_num_seqs=2, max_queued_requests=3)
    await engine.submit([[5]], tokens(9, n=3))
    with pytest.raises(OverloadedError):
        await engine.submit([[5]], tokens(9, n=3))
    await finish(engine.submit([[5]], tokens(9, n=2)))


async def test_only_a_request_that_has_not_begun_runs_out_of_its_wait(tiny_llama):
    engine, model = priced(tiny_llama, max_wait=0.2)
    model.gate.clear()
    first, begun = [await engine.submit([[5 + i]], tokens(1)) for i in range(2)]
    await until(lambda: begun.begun_at)
    late = await engine.submit([[9]], tokens(1), Caller("other"))
    with pytest.raises(OverloadedError) as refusal:
        await late.started()
    assert refusal.value.reason == "wait_expired"
    model.gate.set()
    assert await first.results()
    assert await begun.results()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("n", [1, 4])
async def test_a_flood_neither_starves_another_tenant_nor_takes_its_place(tiny_llama, late, n):
    engine, _ = priced(tiny_llama, late=late, max_num_seqs=4, max_queued_requests=20)
    flood = [await engine.submit([[5 + i]], tokens(30), Caller("flood")) for i in range(24)]
    with pytest.raises(OverloadedError):
        await engine.submit([[5]], tokens(30), Caller("flood"))
    await flood[0].started()
    await finish(engine.submit([[5]], tokens(2, n=n), Caller("quiet")))
    # It preempts up to its share, and its choices take turns in that.
    assert not any(generation.ended_at for generation in flood)
    engine.close()


async def test_busy_tenants_are_served_by_weight(tiny_llama):
    engine, _ = priced(tiny_llama, max_num_seqs=4)
    callers = [Caller("light", 1), Caller("heavy", 3)]
    generations = [await engine.submit([[5]], tokens(8), c) for c in callers for _ in range(60)]
    await until(lambda: engine.stats().generated_tokens >= 400)
    served = Counter()
    for generation in generations:
        served[generation.caller.tenant] += generation.generated_tokens
    assert served["heavy"] / served["light"] == pytest.approx(3, rel=0.2)
    engine.close()


async def test_priority_orders_a_tenants_requests(tiny_llama):
    engine, _ = priced(tiny_llama, max_num_seqs=1)
    generations = [await engine.submit([[5]], tokens(2), Caller(priority=p)) for p in (2, 0, 1, 0)]
    await engine.idle()
    assert sorted(range(4), key=lambda i: generations[i].ended_at) == [1, 3, 2, 0]


async def test_a_long_prompt_is_cut_by_time_only_while_others_stream(tiny_llama):
    engine, model = priced(tiny_llama)
    sizes, forward = [], model.forward
    model.forward = lambda inputs, batch: sizes.append(len(inputs)) or forward(inputs, batch)
    stream = await engine.submit([[5] * 400], tokens(50))
    await stream.started()
    await finish(engine.submit([[6] * 500], tokens(1)))
    assert sizes[0] == 400
    assert 120 < max(sizes[1:]) <= 140
    await stream.results()


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        ([5] * 64, {}, "prompt"),
        ([5] * 60, {"max_tokens": 5}, "max_tokens"),
        ([5] * 60, {"min_tokens": 5}, "min_tokens"),
        ([5], {"n": 4, "use_beam_search": True, "max_tokens": 30}, "max_tokens"),
        ([5], {"n": 33, "use_beam_search": True}, "n"),
        ([], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([259], {}, "prompt"),
        ([5], {"logit_bias": {259: 1}}, "logit_bias"),
        ([5], {"stop_token_ids": [-1]}, "stop_token_ids"),
        ([5], {"logprobs": 21}, "logprobs"),
    ],
)
async def test_what_can_never_run_is_invalid(tiny_llama, prompt, params, param):
    engine, _ = ledger_engine(tiny_llama, kv_cache_tokens=64)
    with pytest.raises(InvalidRequestError) as error:
        await engine.submit([prompt], SamplingParams(**params))
    assert error.value.param == param


def test_the_cost_model_learns_a_machine(tiny_llama):
    def seconds(work):
        return max(0.008, 0.0012 * work.tokens) + 2e-7 * work.pairs

    cost = CostModel(Ledger(tiny_llama).info, token_bytes=1)
    cost.calibrate(0.03, 0.01, 32)
    steps = [Work().plus(1, 100, 1), Work().plus(32, 100, 32), Work().plus(300, 0, 1)]
    for work in steps * 100:
        cost.learn(work, seconds(work))
    assert [cost.seconds(w) for w in steps] == pytest.approx([seconds(w) for w in steps], rel=0.1)


async def test_a_slow_reader_gets_one_merged_output(tiny_llama):
    engine, _ = ledger_engine(tiny_llama)
    generation = await engine.submit([[5]], tokens(40, logprobs=0))
    await engine.idle()
    await asyncio.sleep(0)
    (output,) = [output async for output in generation]
    assert len(output.token_ids) == len(output.logprobs) == 40


def test_the_wait_for_a_place_is_that_of_playing_the_queue_forward():
    rng = random.Random(0)
    for _ in range(300):
        places, queued, length = rng.randint(1, 9), rng.randint(0, 40), rng.randint(1, 30)
        finishes = sorted(rng.choices([1, 5, 17, 30, 900], k=rng.randint(0, places)))
        free_at = [0] * (places - len(finishes)) + finishes
        for _ in range(queued):
            heapq.heapreplace(free_at, free_at[0] + length)
        running = np.array(finishes, float), np.ones(len(finishes))
        assert _steps_until_room(places, *running, queued, queued * length, 1) == free_at[0]
