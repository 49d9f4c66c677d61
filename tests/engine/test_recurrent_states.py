"""Recurrent layers: where their states are saved, what hits them, and what they may take."""

import asyncio
from dataclasses import replace

import pytest

from headrace.engine.errors import InvalidRequestError, OverloadedError, StartupError
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from tests.drafters.checks import draft_always
from tests.engine.ledger import RECURRENT, finish, ledger_engine
from tests.engine.test_workloads import assert_all_blocks_free, calm_engine
from tests.tiny import EOS

LAYERS = (RECURRENT, 0)
TEXT = [3 + i * i % 241 for i in range(500)]
PARAMS = SamplingParams(max_tokens=20, ignore_eos=True, seed=1, logprobs=1)
STATE_GIB = 8 / 2**30  # of the ledger's


def hybrid(folder, late=False, **options):
    return ledger_engine(folder, late, {"layer_windows": LAYERS}, **{"block_size": 4} | options)


@pytest.fixture
def ask(tiny_llama):
    """Holds the answer to that of an engine with no cache."""

    async def ask(engine, prompt, params=PARAMS):
        result = await finish(engine.submit([prompt], params))
        alone = await finish(calm_engine(tiny_llama, LAYERS).submit([prompt], params))
        assert result.outputs == alone.outputs
        return result

    return ask


@pytest.mark.parametrize("late", [False, True])
async def test_the_next_turn_resumes_near_the_end_of_the_reply(tiny_llama, ask, late):
    engine, _ = hybrid(tiny_llama, late)
    reply = (await ask(engine, TEXT[:50])).outputs[0].token_ids
    assert (await ask(engine, TEXT[:50] + reply + TEXT[60:70])).prompt.cached_tokens == 68


@pytest.mark.parametrize("length", range(64, 68))
async def test_a_template_may_rewrite_the_end_of_the_prompt(tiny_llama, ask, length):
    engine, _ = hybrid(tiny_llama)
    await ask(engine, TEXT[:length])
    assert (await ask(engine, TEXT[: length - 5] + TEXT[100:130])).prompt.cached_tokens == 56


async def test_a_new_conversation_hits_the_system_prompt(tiny_llama, ask):
    engine, _ = hybrid(tiny_llama)
    system = [*TEXT[:41], EOS]
    await ask(engine, system + TEXT[100:150])
    assert (await ask(engine, system + TEXT[200:250])).prompt.cached_tokens == 40


async def test_a_plain_text_hits_a_waypoint_and_then_where_prompts_part(tiny_llama, ask):
    engine, _ = hybrid(tiny_llama)
    hits = [(await ask(engine, TEXT[:301] + [i] * 50)).prompt.cached_tokens for i in (5, 6, 7)]
    assert hits == [0, 256, 300]


async def test_a_burst_computes_its_common_prefix_once(tiny_llama):
    engine, model = hybrid(tiny_llama, max_num_batched_tokens=32)
    prompts = [TEXT[:101] + [i] * 30 for i in range(5, 10)]
    results = await (await engine.submit(prompts, SamplingParams(max_tokens=1))).results()
    assert [result.prompt.cached_tokens for result in results] == [0] + [100] * 4
    assert model.computed == 100 + 5 * 31


async def test_saved_states_stay_within_their_budget(tiny_llama, ask):
    engine, _ = hybrid(tiny_llama, state_cache_gib=4 * STATE_GIB, max_num_seqs=3)
    assert engine.limits.state_slots == 3 + 4
    one = SamplingParams(max_tokens=1, seed=1)
    prompts = [[i] * 7 for i in range(5, 11)]
    for prompt in prompts:
        await ask(engine, prompt, one)
    hits = [(await ask(engine, prompt, one)).prompt.cached_tokens for prompt in prompts[::-1]]
    assert hits == [4, 4, 4, 4, 0, 0]


async def test_long_replies_do_not_flush_a_prompts_state(tiny_llama, ask):
    engine, _ = hybrid(tiny_llama, state_cache_gib=6 * STATE_GIB)
    await ask(engine, TEXT[:7], SamplingParams(max_tokens=1, seed=1))
    await (await engine.submit([[i] for i in range(5, 25)], PARAMS)).results()
    assert (await ask(engine, TEXT[:7])).prompt.cached_tokens == 4


@pytest.mark.parametrize("options", [{"state_cache_gib": 0}, {"enable_prefix_caching": False}])
async def test_with_no_saved_states_beams_still_fork(tiny_llama, ask, options):
    engine, model = hybrid(tiny_llama, max_num_seqs=3, **options)
    assert engine.limits.state_slots == 3
    beams = SamplingParams(n=3, use_beam_search=True, max_tokens=9, ignore_eos=True)
    for _ in range(2):
        assert (await ask(engine, TEXT[:30], beams)).prompt.cached_tokens == 0
    assert model.computed == 2 * (30 + 3 * 8)


async def test_a_flush_forgets_states(tiny_llama, ask):
    engine, _ = hybrid(tiny_llama)
    await ask(engine, TEXT[:50])
    engine.flush_cache()
    await ask(engine, TEXT[:70])  # which brings the blocks back
    assert (await ask(engine, TEXT[:50])).prompt.cached_tokens == 0


@pytest.mark.parametrize("late", [False, True])
async def test_rejected_drafts_are_undone(tiny_llama, ask, late):
    engine, _ = hybrid(tiny_llama, late, speculative="ngram", max_num_seqs=1)
    draft_always(engine)
    greedy = SamplingParams(temperature=0, max_tokens=120, ignore_eos=True, logprobs=0)
    reply = (await ask(engine, TEXT[:9], greedy)).outputs[0].token_ids
    stats = engine.stats()
    assert stats.drafted_tokens > stats.accepted_tokens > 10
    assert (await ask(engine, TEXT[:9] + reply + [5])).prompt.cached_tokens == 128
    assert_all_blocks_free(engine)


async def test_memory_for_states_bounds_the_batch_and_so_admission(tiny_llama, monkeypatch):
    budget = "headrace.engine.backends.base.Backend.cache_budget"
    monkeypatch.setattr(budget, lambda *_: (32, 1 << 20))
    engine, model = hybrid(tiny_llama, max_queued_requests=0)
    assert (engine.limits.max_num_seqs, engine.limits.saved_states) == (2, 1)
    model.gate.clear()
    running = await engine.submit([[5], [6]], PARAMS)
    with pytest.raises(OverloadedError):
        await engine.submit([[7]], PARAMS)
    model.gate.set()
    await running.results()
    monkeypatch.setattr(budget, lambda *_: (32, 100))
    with pytest.raises(StartupError, match=r"13 recurrent states .* max_num_seqs"):
        hybrid(tiny_llama, max_num_seqs=13)


@pytest.mark.parametrize("late", [False, True])
async def test_a_session_keeps_its_state_between_turns(tiny_llama, ask, late):
    engine, model = hybrid(tiny_llama, late, enable_prefix_caching=False)
    session, history = (await engine.sessions.create()).id, []
    for turn in (TEXT[:1], TEXT[:31], TEXT[40:45]):
        history += turn
        expected = await finish(calm_engine(tiny_llama, LAYERS).submit([history], PARAMS))
        stop = expected.outputs[0].token_ids[5]  # an end that running ahead would overshoot
        params = replace(PARAMS, stop_token_ids=[stop])
        await finish(engine.sessions.append(session, turn, Caller()))
        (output,) = (await finish(engine.sessions.generate(session, params, Caller()))).outputs
        assert output.logprobs == expected.outputs[0].logprobs[: len(output.token_ids)]
        history += output.token_ids
    assert model.computed == len(history) - 1


async def test_a_session_goes_on_exactly_after_a_cancel(tiny_llama, ask):
    engine, model = hybrid(tiny_llama)
    session = (await engine.sessions.create()).id
    await finish(engine.sessions.append(session, TEXT[:90], Caller()))
    generation = await engine.sessions.generate(session, replace(PARAMS, max_tokens=300), Caller())
    said = (await anext(generation)).token_ids
    generation.abort()
    result = await finish(engine.sessions.generate(session, PARAMS, Caller()))
    assert model.computed < 90 + len(said) + 30
    assert result.outputs == (await ask(engine, TEXT[:90] + said)).outputs


async def test_more_sessions_than_states_all_go_on(tiny_llama, ask):
    engine, _ = hybrid(tiny_llama, max_num_seqs=2, state_cache_gib=STATE_GIB)
    sessions = [(await engine.sessions.create()).id for _ in range(5)]
    for i, session in enumerate(sessions):
        await finish(engine.sessions.append(session, TEXT[i : i + 30], Caller()))
    turns = [finish(engine.sessions.generate(session, PARAMS, Caller())) for session in sessions]
    for i, result in enumerate(await asyncio.gather(*turns)):
        assert result.outputs == (await ask(engine, TEXT[i : i + 30])).outputs


async def test_a_window_is_refused(tiny_llama):
    with pytest.raises(InvalidRequestError, match="recurrent layers"):
        await hybrid(tiny_llama)[0].sessions.create(window_tokens=16)
