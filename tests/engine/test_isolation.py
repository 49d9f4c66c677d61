"""No request harms another. Time is counted in steps, or held by hand."""

import asyncio
import random
import re
import threading
import time

import numpy as np
import pytest

from headrace.engine.decoding import grammar
from headrace.engine.errors import GenerationError, OverloadedError
from headrace.engine.inputs import Caller
from headrace.engine.params import Grammar, SamplingParams
from headrace.engine.scheduling.executor import FairExecutor, current_tenant
from tests.engine.ledger import finish, ledger_engine
from tests.engine.test_admission import priced, tokens
from tests.engine.test_workloads import assert_all_blocks_free, calm_engine
from tests.tiny import EOS

A, B, C = Caller("a"), Caller("b"), Caller("c")
LONG = {"context_length": 1024}
LETTERS = Grammar("regex", "[a-z]+")


async def running(engine, prompt, params, caller):
    generation = await engine.submit([prompt], params, caller)
    await generation.started()
    return generation


async def steps_to_finish(engine, prompt, params, caller):
    before = engine.stats().steps
    await finish(engine.submit([prompt], params, caller))
    return engine.stats().steps - before


@pytest.mark.parametrize("late", [False, True])
async def test_choices_as_wide_as_the_batch_take_turns(tiny_llama, late):
    engine, _ = priced(tiny_llama, late=late, max_num_seqs=32)
    stream = await running(engine, [5], tokens(500), A)
    wide = await engine.submit([[6] * 9], params := tokens(12, n=32, seed=1), B)
    assert await steps_to_finish(engine, [7], tokens(1), C) <= 4
    await wide.started()
    assert await steps_to_finish(engine, [7], tokens(1), C) <= 4
    (result,) = await wide.results()
    assert stream.ended_at is None
    engine.close()
    alone = await finish(calm_engine(tiny_llama).submit([[6] * 9], params))
    assert result.outputs == alone.outputs


WHOLE_ENGINE = {
    "beams": ([6], {"n": 8, "use_beam_search": True}),
    "prompt": ([6] * 490, {}),
}


@pytest.mark.parametrize("kind", WHOLE_ENGINE)
async def test_what_needs_the_whole_engine_is_refused_at_once_beside_a_long_stream(
    tiny_llama, kind
):
    engine, _ = priced(tiny_llama, max_num_seqs=8, kv_cache_tokens=512, max_wait=3)
    await running(engine, [5] * 40, SamplingParams(min_tokens=400), A)
    prompt, options = WHOLE_ENGINE[kind]
    with pytest.raises(OverloadedError) as refusal:
        await engine.submit([prompt], tokens(5, **options), B)
    assert refusal.value.reason == "predicted_wait"
    engine.close()


@pytest.mark.parametrize("asker", [B, C], ids=["same key", "other key"])
@pytest.mark.parametrize("kind", WHOLE_ENGINE)
async def test_while_it_waits_for_a_short_stream_others_go_ahead(tiny_llama, kind, asker):
    engine, _ = priced(tiny_llama, max_num_seqs=8, kv_cache_tokens=512)
    stream = await running(engine, [5] * 40, tokens(60), A)
    prompt, options = WHOLE_ENGINE[kind]
    whole = await engine.submit([prompt], tokens(5, **options), B)
    assert whole.predicted_wait > 0.5
    assert await steps_to_finish(engine, [7], tokens(1), asker) <= 3
    assert stream.ended_at is None
    assert await whole.results()


@pytest.mark.parametrize("kind", WHOLE_ENGINE)
async def test_once_it_runs_it_gives_way_to_a_key_within_its_share(tiny_llama, kind):
    engine, _ = priced(tiny_llama, max_num_seqs=8, kv_cache_tokens=512)
    prompt, options = WHOLE_ENGINE[kind]
    whole = await running(engine, prompt, params := tokens(20, seed=1, **options), B)
    assert await steps_to_finish(engine, [7] * 30, tokens(1), C) <= 3
    (result,) = await whole.results()
    assert engine.stats().preemptions
    alone = await finish(calm_engine(tiny_llama).submit([prompt], params))
    assert result.outputs == alone.outputs


async def test_those_that_go_ahead_cannot_starve_it(tiny_llama):
    engine, _ = priced(tiny_llama, max_num_seqs=4)
    await running(engine, [5], tokens(20), A)
    beams = await engine.submit([[6]], tokens(3, n=4, use_beam_search=True), A)
    later = await running(engine, [7], tokens(200), A)
    assert beams.begun_at is None
    await beams.results()
    assert later.generated_tokens < 40
    await later.results()


@pytest.mark.parametrize("seed", range(12))
async def test_no_batch_slot_stays_empty_while_a_request_that_fits_waits(tiny_llama, seed):
    """And a key's first small request starts at once, whatever the others have asked for."""
    rng = random.Random(seed)
    options = {"max_num_seqs": 8, "kv_cache_tokens": 400, "max_wait": 1e6}
    engine, _ = priced(tiny_llama, late=seed % 2 == 1, **options)
    queues, scheduler = engine.core.queues, engine.core.scheduler
    plan, passed_over, first_plans = scheduler.plan, {}, {}

    def fits(sequence):
        request, context = sequence.request, sequence.context
        blocks = queues.cache.peak_blocks(context, context.length) + queues.blocks.watermark(
            context
        )
        slots = request.width if request.lockstep else 1
        return slots <= queues.batch_slots.free and blocks <= queues.cache.pool.free

    stepped = asyncio.Event()

    async def pause(steps):
        due = engine.stats().steps + steps
        while engine.stats().steps < due and engine.core.outputs.states:
            stepped.clear()
            await stepped.wait()

    def checked_plan():
        if not (planned := plan()):
            return planned
        waiting = (s for tenant in queues.tenants.values() for s in tenant.waiting)
        for sequence in (s for s in waiting if not s.generated):
            passed_over[sequence] = passed_over.get(sequence, 0) + 1 if fits(sequence) else 0
            if sequence.request.caller is C:
                first_plans[sequence] = first_plans.get(sequence, 0) + 1
        return planned

    commit = engine.core.loop.commit
    engine.core.loop.commit = lambda output: commit(output) or stepped.set()
    scheduler.plan = checked_plan

    async def heavy(index):
        await pause(rng.randint(0, 30))
        length, more = rng.choice(
            [
                (3, {}),
                (rng.randint(20, 150), {}),
                (rng.randint(340, 380), {}),
                (9, {"n": rng.randint(2, 12)}),
                (9, {"n": rng.randint(2, 8), "use_beam_search": True}),
            ]
        )
        params = tokens(rng.randint(1, 12), **more)
        await finish(engine.submit([[10 + index] * length], params, rng.choice([A, B])))

    heavies = asyncio.gather(*map(heavy, range(14)))
    while not heavies.done():
        await finish(engine.submit([[rng.randint(100, 200)] * 4], tokens(2), C))
        await pause(rng.randint(1, 6))
    await heavies
    await engine.idle()
    assert_all_blocks_free(engine)
    # Places are kept a few steps for those ahead that wait for a block which is being computed.
    assert passed_over
    assert max(passed_over.values()) <= 5
    assert max(first_plans.values(), default=0) <= 3


@pytest.mark.parametrize("caller", [A, B], ids=["same key", "other key"])
async def test_more_prompts_than_the_queue_holds_are_served_beside_a_stream(tiny_llama, caller):
    engine, _ = priced(tiny_llama, max_num_seqs=4, max_queued_requests=8)
    await running(engine, [5], tokens(500), A)
    many = await engine.submit([[6 + i] for i in range(40)], tokens(1), caller)
    with pytest.raises(OverloadedError, match="queue is full"):
        await engine.submit([[6 + i] for i in range(40)], tokens(1), caller)
    assert len(await many.results()) == 40
    engine.close()


async def test_the_wait_counts_from_arrival(tiny_llama):
    engine, _ = priced(tiny_llama)
    await running(engine, [5], tokens(500), A)
    with pytest.raises(OverloadedError, match="the limit is 30 s"):
        await engine.submit([[6]], tokens(1), Caller("b", arrived_at=time.monotonic() - 60))
    await finish(engine.submit([[6]], tokens(1), Caller("b", arrived_at=time.monotonic())))
    engine.close()


@pytest.mark.parametrize("options", [{}, {"n": 2}, {"n": 2, "use_beam_search": True}], ids=str)
async def test_a_reply_that_outgrows_the_cache_beside_a_session_ends_with_length(
    tiny_llama, options
):
    engine, _ = ledger_engine(tiny_llama, kv_cache_tokens=1024, block_size=8, info=LONG)
    session = await engine.sessions.create("a", window_tokens=200)
    await finish(engine.sessions.append(session.id, [5] * 250, A))
    params = SamplingParams(ignore_eos=True, logprobs=0, seed=1, **options)
    result = await finish(engine.submit([[6] * 800], params, B))
    assert [output.finish_reason for output in result.outputs] == ["length"] * params.n
    assert all(0 < len(o.token_ids) == len(o.logprobs) < 30 for o in result.outputs)


async def test_a_prefix_that_an_idle_session_holds_is_not_counted_as_free(tiny_llama):
    engine, _ = priced(tiny_llama, kv_cache_tokens=200)
    session = await engine.sessions.create("a")
    await finish(engine.sessions.append(session.id, [5] * 80, A))
    await running(engine, [6] * 80, tokens(10), A)
    assert (await finish(engine.submit([[5] * 80 + [7] * 70], tokens(1), A))).outputs


@pytest.fixture
def masks(monkeypatch):
    """Cleared, it holds every mask that is not known yet."""
    gate, mask = threading.Event(), grammar._Matcher.mask
    gate.set()

    def held(matcher):
        assert matcher._mask is not None or gate.wait(30)
        return mask(matcher)

    monkeypatch.setattr(grammar._Matcher, "mask", held)
    yield gate
    gate.set()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("beams", [False, True])
async def test_a_sequence_whose_mask_is_late_sits_out(tiny_llama, masks, late, beams):
    engine, _ = ledger_engine(tiny_llama, late)
    params = SamplingParams(
        grammar=LETTERS, n=3, use_beam_search=beams, seed=1, max_tokens=8, min_tokens=8
    )
    expected = await finish(engine.submit([[5]], params, B))
    masks.clear()
    slow, aborted = [await running(engine, [5], params, B) for _ in range(2)]
    await finish(engine.submit([[6]], tokens(20), A))
    assert slow.generated_tokens <= 3
    aborted.abort()
    masks.set()
    assert (await slow.results())[0].outputs == expected.outputs
    await engine.idle()
    assert_all_blocks_free(engine)


async def test_no_choice_advances_on_a_lexer_that_anothers_mask_may_lock(tiny_llama, monkeypatch):
    """llguidance's copies share a lexer, and wait for its lock without letting go of the GIL."""
    real, users = grammar.LLMatcher, {}

    class Traced:
        def __init__(self, *arguments, inner=None, lexer=None, **options):
            self.inner, self.lexer = inner or real(*arguments, **options), lexer or self

        def deep_copy(self):
            return Traced(inner=self.inner.deep_copy(), lexer=self.lexer)

        def __getattr__(self, name):
            users.setdefault(self.lexer, {}).setdefault(name, set()).add(self)
            return getattr(self.inner, name)

    monkeypatch.setattr(grammar, "LLMatcher", Traced)
    engine, _ = ledger_engine(tiny_llama)
    ambiguous = Grammar("grammar", "start: e\ne: e e | /[a-z ]/")
    params = SamplingParams(grammar=ambiguous, n=8, seed=1, max_tokens=5, min_tokens=5)
    result = await finish(engine.submit([[5]], params))
    assert all(re.fullmatch("[a-z ]{5}", output.text) for output in result.outputs)
    start, *own = users.values()
    assert len(start["compute_bitmask"]) == 1  # as it was compiled
    assert [len(calls["compute_bitmask"] | calls["consume_token"]) for calls in own] == [1] * 8


async def test_a_mask_that_fails_ends_only_its_request(tiny_llama, monkeypatch):
    engine, _ = ledger_engine(tiny_llama)
    params = SamplingParams(grammar=LETTERS, max_tokens=8, min_tokens=8)
    await finish(engine.submit([[5]], params))
    mask = grammar._Matcher.mask
    monkeypatch.setattr(grammar._Matcher, "mask", lambda m: 1 / 0 if m._mask is None else mask(m))
    other = await engine.submit([[6]], tokens(20))
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        await finish(engine.submit([[5]], params))
    assert await other.results()


async def test_sessions_with_their_own_eos_share_one_index_of_the_vocabulary(
    tiny_llama, monkeypatch
):
    engine, _ = ledger_engine(tiny_llama)
    engine.core.inputs.constraints.prepare()
    monkeypatch.setattr(grammar, "LLTokenizer", None)
    (letter,) = engine.tokenizer.encode("q", add_special_tokens=False)
    for eos in (7, 9, letter):
        session = await engine.sessions.create("", eos_token_ids=[eos])
        await finish(engine.sessions.append(session.id, [5], Caller()))
        params = SamplingParams(
            grammar=Grammar("regex", "[a-z]{3,9}"), logit_bias={eos: 50, EOS: 100}, max_tokens=9
        )
        (output,) = (await finish(engine.sessions.generate(session.id, params, Caller()))).outputs
        assert (len(output.text), output.finish_reason) == (3, "stop")
        assert np.flatnonzero(np.array(output.token_ids) == eos).tolist() == [3]


def test_threads_are_bounded_and_go_to_tenants_in_turn():
    gate, order = threading.Semaphore(0), []
    with FairExecutor("test", threads_each=1) as threads:

        def job(name):
            order.append(name)
            assert gate.acquire(timeout=30)

        flood = [threads.submit_for("a", lambda: job("a")) for _ in range(5)]
        assert flood[-1].cancel()
        token = current_tenant.set("b")
        assert threads.submit(divmod, 7, 2).result(30) == (3, 1)
        assert isinstance(threads.submit(divmod, 7, 0).exception(30), ZeroDivisionError)
        current_tenant.reset(token)
        assert not flood[1].running()
        gate.release(4)
    assert order == ["a"] * 4
