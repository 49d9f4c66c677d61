import asyncio
import random

import pytest

from headrace.engine.errors import (
    InvalidRequestError,
    OverloadedError,
    SessionBusyError,
    SessionLimitError,
    SessionNotFoundError,
)
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from tests.engine.ledger import finish, ledger_engine, until

ME = Caller()
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=5, logprobs=1, repetition_penalty=1.2)
ENDLESS = SamplingParams(max_tokens=200, ignore_eos=True)
TEXT = random.Random(0).choices(range(3, 250), k=1300)


async def test_a_turn_pays_for_its_new_tokens_and_equals_a_plain_request(tiny_llama):
    engine, model = ledger_engine(tiny_llama, enable_prefix_caching=False)
    session, history = (await engine.sessions.create()).id, []
    for turn in (TEXT[:1], TEXT[:31], TEXT[40:45]):
        await finish(engine.sessions.append(session, turn, ME))
        result = await finish(engine.sessions.generate(session, PARAMS, ME))
        prompt, history = history + turn, history + turn + result.outputs[0].token_ids
    assert model.computed == len(history) - 1 == (await engine.sessions.info(session)).cached_tokens
    assert result.outputs == (await finish(engine.submit([prompt], PARAMS))).outputs


async def test_an_idle_session_gives_way_and_is_rebuilt_exactly(tiny_llama):
    engine, _ = ledger_engine(tiny_llama, kv_cache_tokens=128)
    session = (await engine.sessions.create()).id
    await finish(engine.sessions.append(session, TEXT[:100], ME))
    await finish(engine.submit([TEXT[200:320]], PARAMS))
    assert (await engine.sessions.info(session)).cached_tokens == 0
    result = await finish(engine.sessions.generate(session, PARAMS, ME))
    assert result.outputs == (await finish(engine.submit([TEXT[:100]], PARAMS))).outputs


async def test_sessions_that_together_exceed_the_cache_all_finish(tiny_llama):
    engine, _ = ledger_engine(tiny_llama, kv_cache_tokens=128, max_num_seqs=1)
    sessions = [(await engine.sessions.create()).id for _ in range(3)]
    for i, session in enumerate(sessions):
        await finish(engine.sessions.append(session, TEXT[i : i + 40], ME))
    appends = [engine.sessions.append(session, TEXT[:60], ME) for session in sessions]
    assert len(await asyncio.gather(*map(finish, appends))) == 3


@pytest.mark.parametrize("late", [False, True])
async def test_a_window_is_bounded_and_blind_to_how_appends_were_split(tiny_llama, late):
    engine, model = ledger_engine(tiny_llama, late, block_size=4, kv_cache_tokens=640)
    peak, forward = [], model.forward
    model.forward = lambda x, batch: (
        peak.append(batch.host.block_tables.shape[2]) or forward(x, batch)
    )
    outcomes = []
    for size in (1300, 37):
        session, scores = (await engine.sessions.create(sink_tokens=3, window_tokens=22)).id, []
        for at in range(0, 1300, size):
            append = engine.sessions.append(session, TEXT[at : at + size], ME, prompt_logprobs=0)
            scores += (await finish(append)).prompt.logprobs
        result = await finish(engine.sessions.generate(session, PARAMS, ME))
        info = await engine.sessions.info(session)
        assert (info.history_tokens, info.cached_tokens, info.dropped_tokens) == (1308, 24, 1283)
        outcomes.append((scores, result.outputs))
        await engine.sessions.close(session)
    assert outcomes[0] == outcomes[1]
    assert len(scores) == 1300
    assert max(peak) <= 1 + (22 + 256 + 3) // 4 + 1
    assert engine.stats().used_blocks == 0
    plain = await finish(engine.submit([TEXT[:100]], PARAMS))
    assert plain.prompt.cached_tokens == 24  # nothing from after the window first slid


async def test_a_windowed_session_is_never_evicted(tiny_llama):
    engine, _ = ledger_engine(tiny_llama, info={"context_length": 640}, kv_cache_tokens=640)
    session = (await engine.sessions.create(sink_tokens=2, window_tokens=40)).id
    with pytest.raises(SessionLimitError, match="half the cache"):
        await engine.sessions.create(window_tokens=40)
    await finish(engine.sessions.append(session, TEXT[:100], ME))
    crowd = await engine.submit([TEXT[i : i + 140] for i in range(4)], ENDLESS)
    await crowd.started()
    await finish(engine.sessions.append(session, TEXT[:500], ME))
    await crowd.results()
    with pytest.raises(OverloadedError, match="windowed sessions"):
        await finish(engine.submit([TEXT[:620]], PARAMS))
    assert (await engine.sessions.info(session)).cached_tokens == 41


async def test_a_busy_session_is_guarded_and_usable_right_after_a_cancel(tiny_llama):
    engine, _ = ledger_engine(tiny_llama)
    session = (await engine.sessions.create()).id
    await finish(engine.sessions.append(session, TEXT[:9], ME))
    generation = await engine.sessions.generate(session, ENDLESS, ME)
    said = (await anext(generation)).token_ids
    with pytest.raises(SessionBusyError):
        await engine.sessions.append(session, [5], ME)
    with pytest.raises(SessionBusyError):
        await engine.sessions.close(session)
    generation.abort()
    result = await finish(engine.sessions.generate(session, PARAMS, ME))
    assert result.outputs == (await finish(engine.submit([TEXT[:9] + said], PARAMS))).outputs


async def test_a_refused_append_adds_nothing(tiny_llama):
    engine, _ = ledger_engine(tiny_llama, max_num_seqs=1, max_queued_requests=0)
    session = (await engine.sessions.create()).id
    async with await engine.submit([[5]], ENDLESS):
        with pytest.raises(OverloadedError):
            await engine.sessions.append(session, TEXT[:50], ME)
    with pytest.raises(InvalidRequestError, match="empty"):
        await engine.sessions.generate(session, PARAMS, ME)


async def test_only_idle_sessions_expire(tiny_llama):
    engine, model = ledger_engine(tiny_llama, session_ttl=0.03)
    idle, busy = (await engine.sessions.create()).id, (await engine.sessions.create()).id
    model.gate.clear()
    generation = await engine.sessions.append(busy, TEXT[:9], ME)
    await asyncio.sleep(0.1)
    assert (await engine.sessions.info(busy)).history_tokens == 9
    for session, tenant in ((idle, ""), (busy, "another")):
        with pytest.raises(SessionNotFoundError):
            await engine.sessions.info(session, tenant)
    model.gate.set()
    await generation.results()
    await until(lambda: not engine.stats().sessions)
    assert engine.stats().used_blocks == 0
