"""Which models give way, and when. No engine runs here."""

from types import SimpleNamespace

import pytest

from headrace.app.gateway.residence import Holder, Residence
from headrace.app.gateway.swaps import SwapPlanner
from headrace.app.telemetry.record import RequestRecord
from headrace.engine.info import HOST, MemoryPlan
from headrace.engine.inputs import Caller

NOW, LOAD = 1000.0, 4.0


def planned(budget, **sizes):
    """A name in capitals stays loaded."""
    residences = {}
    for name in sizes:
        settings = SimpleNamespace(load="at-start" if name.isupper() else "on-demand")
        residences[name] = Residence(SimpleNamespace(name=name, settings=settings), LOAD)
    forecasts = {name: SimpleNamespace(most_bytes={HOST: size}) for name, size in sizes.items()}
    plan = MemoryPlan(forecasts, {HOST: budget}, 1)
    return SwapPlanner(list(residences.values()), plan), SimpleNamespace(**residences)


def load(residence, ago=100.0, idle=50.0, busy=None):
    residence.state, residence.since, residence.used_at = "loaded", NOW - ago, NOW - idle
    if busy:
        residence.holders[RequestRecord("", "http", "", None)] = Holder(busy, NOW)


def test_the_least_recently_used_go_first_the_busy_last_and_no_more_than_must():
    planner, m = planned(11, KEPT=2, old=1, recent=3, busy=3, small=2, large=5, whole=8)
    load(m.old, idle=90)
    load(m.recent, idle=10)
    load(m.busy, idle=99, busy=Caller())

    def victims(wanted):
        return [each.model.name for each in planner.victims(wanted, planner.in_memory())]

    assert victims(m.small) == ["old"]
    assert victims(m.large) == ["old", "recent"]
    assert victims(m.whole) == ["old", "recent", "busy"]
    m.old.state = "unloaded"
    assert victims(m.small) == []


@pytest.mark.parametrize(
    ("state", "to_live", "to_background"),
    [
        ({}, True, True),
        ({"ago": 5, "idle": 0.5}, False, False),  # its client may be about to ask again
        ({"ago": 5, "idle": 2}, True, False),
        ({"ago": 5, "busy": Caller()}, False, False),
        ({"ago": 13, "busy": Caller()}, True, False),  # its tenure is over
        ({"ago": 50, "busy": Caller(background=True)}, True, False),
        ({"ago": 130, "busy": Caller(background=True)}, True, True),
    ],
)
def test_when_a_model_gives_way(state, to_live, to_background):
    _, m = planned(3, a=2)
    load(m.a, **state)
    assert [m.a.gives_way(NOW, to_live=live) for live in (True, False)] == [to_live, to_background]
    m.a.kept_until = NOW + 1
    assert not m.a.gives_way(NOW, to_live=True)


def test_the_predicted_wait_has_the_tenures_and_the_loads_ahead():
    planner, m = planned(3, a=2, b=2, c=2)
    assert planner.seconds_until_loaded(m.b, NOW) == LOAD
    load(m.a, ago=5, busy=Caller())
    m.a.request_seconds = 1.0
    first = 3 * LOAD - 5 + 1 + LOAD
    assert planner.seconds_until_loaded(m.b, NOW) == first
    m.b.wanted_since, m.b.booked_until = NOW, NOW + first
    assert planner.seconds_until_loaded(m.c, NOW) == first + 3 * LOAD + LOAD
