"""Turns at a shared device, by a clock that the test moves."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from headrace.engine.errors import OverloadedError
from headrace.engine.inputs import Caller
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling import turns as turns_module
from headrace.engine.scheduling.turns import Turns
from headrace.engine.transport.forked import seats_at
from tests.engine.ledger import FixedCost, finish, ledger_engine


@pytest.fixture
def seats():
    with seats_at(dict.fromkeys("abc", "cpu") | {"d": "cuda:0"}) as seats:
        yield {name: Turns(seat) for name, seat in seats.items()}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(turns_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def share_out(seats, clock, models, seconds=60):
    """`models` has each one's tenants and the length of its steps. Returns their shares."""
    used, end = Counter(), clock.now + seconds
    while clock.now < end:
        for name, (tenants, step) in models.items():
            if seats[name].take(tenants, step, in_flight=False):
                used[name] += step
                clock.now += step
    return {name: used[name] / used.total() for name in models}


@pytest.mark.parametrize(
    ("models", "shares"),
    [
        ({"a": ({"x": 1}, 0.01), "b": ({"y": 1}, 0.14)}, [0.5, 0.5]),
        ({"a": ({"x": 3}, 0.01), "b": ({"y": 1}, 0.01)}, [0.75, 0.25]),
        ({"a": ({"x": 1, "z": 1}, 0.02), "b": ({"y": 1}, 0.02)}, [2 / 3, 1 / 3]),
        # A key gains nothing by using two models.
        ({"a": ({"x": 1}, 0.01), "b": ({"x": 1}, 0.1), "c": ({"y": 1}, 0.03)}, [0.25, 0.25, 0.5]),
        ({"a": ({"x": 1}, 0.01), "b": ({}, 0.01)}, [5 / 6, 1 / 6]),  # background work
    ],
)
def test_time_is_shared_by_key_whatever_the_length_of_steps(seats, clock, models, shares):
    assert [*share_out(seats, clock, models).values()] == pytest.approx(shares, abs=0.01)


def test_a_newcomer_goes_next_and_has_saved_up_nothing(seats, clock):
    flood = {"a": ({"x": 1}, 0.1)}
    share_out(seats, clock, flood)
    assert not seats["b"].take({"y": 1}, 0.01, in_flight=False)
    assert not seats["a"].take({"x": 1}, 0.1, in_flight=False)
    assert seats["b"].take({"y": 1}, 0.01, in_flight=False)
    shares = share_out(seats, clock, flood | {"b": ({"y": 1}, 0.01)}, seconds=5)
    assert shares["b"] == pytest.approx(0.5, abs=0.03)


def test_the_turn_passes_only_once_no_step_is_in_flight(seats, clock):
    share_out(seats, clock, {"a": ({"x": 1}, 0.1)}, seconds=1)
    assert not seats["b"].take({"y": 1}, 0.1, in_flight=False)
    assert not seats["a"].take({"x": 1}, 0.1, in_flight=True)
    assert not seats["b"].take({"y": 1}, 0.1, in_flight=False)
    assert not seats["a"].take({"x": 1}, 0.1, in_flight=False)
    assert seats["b"].take({"y": 1}, 0.1, in_flight=False)


def test_a_holder_that_is_stuck_loses_its_turn_and_another_device_never_waits(seats, clock):
    assert seats["a"].take({"x": 1}, 0.1, in_flight=False)
    assert seats["d"].take({"x": 1}, 0.1, in_flight=False)
    assert not seats["b"].take({"y": 1}, 0.1, in_flight=False)
    clock.now += 1.3
    assert share_out(seats, clock, {"b": ({"y": 1}, 0.1)}, seconds=5) == {"b": 1}
    assert seats["b"].outlook(Caller("y"), {}).share == 1


def sharing(folder, turns, **options):
    engine, model = ledger_engine(folder, cost=FixedCost(), **options)
    engine.core.loop._turns = engine.core.admission._turns = turns
    return engine, model


async def test_an_engine_waits_for_the_bell_and_then_keeps_its_steps_short(tiny_llama, seats):
    engine, _ = sharing(tiny_llama, seats["a"])
    assert seats["b"].take({"y": 1}, 20, in_flight=False)
    running = asyncio.create_task(finish(engine.submit([[7] * 500], SamplingParams(max_tokens=1))))
    await asyncio.sleep(0.1)
    assert engine.stats().steps == 0
    seats["b"].leave()
    await asyncio.wait_for(running, 30)
    assert engine.stats().steps >= 3  # one would do, and take half a second


async def test_admission_counts_the_time_that_other_models_take(tiny_llama, seats):
    engine, _ = sharing(tiny_llama, seats["a"])
    prompt, params, hurried = [[7] * 300], SamplingParams(max_tokens=1), Caller("x", max_wait=0.6)
    generation = await engine.submit(prompt, params, hurried)
    await generation.results()
    await engine.idle()

    assert seats["b"].take({"y": 1, "z": 1}, 0.1, in_flight=False)
    with pytest.raises(OverloadedError, match="the first token would take"):
        await engine.submit([[8] * 300], params, hurried)
    patient = await engine.submit([[8] * 300], params, Caller("x"))
    assert patient.predicted_wait == pytest.approx(0.1 + 3 * generation.predicted_wait, rel=0.05)
    seats["b"].leave()
    await patient.results()


def test_a_restarted_model_does_not_claim_the_time_that_has_passed(clock):
    with seats_at(dict.fromkeys("ab", "cpu")) as seats:
        share_out({"a": Turns(seats["a"])}, clock, {"a": ({"x": 1}, 0.1)})
        restarted = {name: Turns(seat) for name, seat in seats.items()}
        shares = share_out(restarted, clock, {"a": ({"x": 1}, 0.1), "b": ({"y": 1}, 0.1)}, 10)
    assert shares["b"] == pytest.approx(0.5, abs=0.02)
