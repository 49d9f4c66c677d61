"""What is computed once and shared, and what must never be."""

import asyncio

import pytest

from headrace.engine.cache.events import BlockRemoved, BlockStored
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from tests.engine.ledger import finish, ledger_engine

PROMPT = [3 + i % 200 for i in range(101)]
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.mark.parametrize("beams", [False, True])
async def test_eight_hypotheses_cost_one_prefill(tiny_llama, beams):
    engine, model = ledger_engine(tiny_llama, info={"context_length": 2048}, block_size=16)
    params = SamplingParams(n=8, use_beam_search=beams, seed=0, max_tokens=4, ignore_eos=True)
    result = await finish(engine.submit([(PROMPT * 11)[:1024]], params))
    assert model.computed == 1024 + 8 * 3
    assert len({tuple(output.token_ids) for output in result.outputs}) > 4


async def test_requests_that_arrive_together_compute_their_prefix_once(tiny_llama):
    engine, model = ledger_engine(tiny_llama, max_num_batched_tokens=32)
    prompts = [[*PROMPT[:100], 10 + i] for i in range(6)]
    results = await asyncio.gather(*(finish(engine.submit([p], ONE_TOKEN)) for p in prompts))
    assert model.computed == 100 + 6
    assert [result.prompt.cached_tokens for result in results] == [0] + [100] * 5


async def test_scoring_reuses_a_context_cached_by_any_request(tiny_llama):
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=3)
    cold = await finish(ledger_engine(tiny_llama)[0].submit([[*PROMPT, 7, 8]], scoring))
    engine, model = ledger_engine(tiny_llama)
    await finish(engine.submit([PROMPT], ONE_TOKEN))
    model.computed = 0
    warm = await finish(engine.submit([[*PROMPT, 7, 8]], scoring))
    assert model.computed == 2
    assert warm.prompt.logprobs == cold.prompt.logprobs
    assert [scored and scored.token_id for scored in warm.prompt.logprobs] == [
        None,
        *PROMPT[1:],
        7,
        8,
    ]
    assert warm.outputs[0].token_ids == []


async def test_tenants_share_no_prefix_and_flush_only_their_own(tiny_llama):
    engine, _ = ledger_engine(tiny_llama)

    async def cached(tenant):
        return (
            await finish(engine.submit([PROMPT], ONE_TOKEN, Caller(tenant)))
        ).prompt.cached_tokens

    assert [await cached(tenant) for tenant in "abab"] == [0, 0, 100, 100]
    engine.flush_cache("a")
    assert [await cached(tenant) for tenant in "ab"] == [0, 100]


async def test_the_least_recently_used_prefix_is_evicted_from_its_end(tiny_llama):
    engine, _ = ledger_engine(tiny_llama, kv_cache_tokens=48)
    events = []
    engine.watch_cache(events.append)
    first, second, third = ([token] * 21 for token in (10, 11, 12))
    for prompt in (first, second, first, third):
        await finish(engine.submit([prompt], ONE_TOKEN))
    stored = [event for event in events if isinstance(event, BlockStored)]
    removed = [event.key for event in events if isinstance(event, BlockRemoved)]
    assert stored[1].parent == stored[0].key.digest
    assert removed == [event.key for event in stored[19:12:-1]]
    assert (await finish(engine.submit([first], ONE_TOKEN))).prompt.cached_tokens == 20
