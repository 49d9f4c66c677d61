import asyncio

import pytest

from headrace.engine.errors import GenerationError
from headrace.engine.params import SamplingParams
from tests.engine.ledger import CRASH_TOKEN, NAN_TOKEN, finish, ledger_engine, until

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, seed=0)


@pytest.mark.parametrize("late", [False, True])
async def test_nan_logits_end_that_request_only(tiny_llama, late):
    engine, _ = ledger_engine(tiny_llama, late)
    alone = await finish(engine.submit([[5, 6]], PARAMS))
    poisoned, neighbour = [await engine.submit([p], PARAMS) for p in ([5, NAN_TOKEN], [5, 6])]
    with pytest.raises(GenerationError, match="not finite"):
        await poisoned.started()
    assert (await neighbour.results())[0].outputs == alone.outputs


@pytest.mark.parametrize("late", [False, True])
async def test_a_failed_step_fails_its_requests_and_the_loop_goes_on(tiny_llama, late):
    engine, _ = ledger_engine(tiny_llama, late)
    expected = await finish(engine.submit([[5, 6]], PARAMS))
    streaming = await engine.submit([[7]], SamplingParams(max_tokens=400, ignore_eos=True))
    await streaming.started()
    for generation in (await engine.submit([[5, 6, CRASH_TOKEN]], PARAMS), streaming):
        with pytest.raises(GenerationError, match="RuntimeError") as error:
            async for output in generation:
                assert output.finish_reason is None
        assert "secret" not in str(error.value)
    assert (await finish(engine.submit([[5, 6]], PARAMS))).outputs == expected.outputs
    await engine.idle()
    assert engine.fault() is None
    assert engine.stats().used_blocks == 0


async def test_a_stuck_step_is_reported(tiny_llama):
    engine, model = ledger_engine(tiny_llama, step_timeout=0.05)
    model.gate.clear()
    generation = await engine.submit([[5]], PARAMS)
    await until(engine.fault)
    with pytest.raises(GenerationError, match="a step has been running"):
        await engine.submit([[5]], PARAMS)
    model.gate.set()
    await generation.results()


async def test_a_dead_loop_fails_everyone_and_is_reported(tiny_llama):
    engine, _ = ledger_engine(tiny_llama)
    engine.core.scheduler.plan = lambda: 1 / 0
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        await finish(engine.submit([[5]], PARAMS))
    assert "died" in engine.fault()


@pytest.mark.parametrize("late", [False, True])
def test_an_event_loop_may_close_with_work_in_flight(tiny_llama, late):
    engine, _ = ledger_engine(tiny_llama, late)

    async def leave():
        generation = await engine.submit([[5]], SamplingParams(max_tokens=400, ignore_eos=True))
        await generation.started()

    asyncio.run(leave())
    assert engine.stats().used_blocks == 0
    assert len(engine.generate([[5]], PARAMS)[0].outputs[0].token_ids) == 12
