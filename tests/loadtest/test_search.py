import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.app.loadtest.results import Load
from headrace.app.loadtest.search import find_max


def search(kind, start, limit, sustained=None, ceiling=1024):
    trials = []

    async def passes(load, phase):
        trials.append((phase, load.level))
        return load.level <= (sustained if phase == "confirm" and sustained else limit)

    return asyncio.run(find_max(passes, Load(kind=kind, level=start), ceiling)), trials


@given(st.integers(1, 2000), st.integers(1, 1000))
def test_a_limit_on_concurrency_is_found_exactly(start, limit):
    finding, trials = search("concurrency", start, limit)
    assert (finding.highest.level, finding.at_ceiling) == (limit, False)
    assert trials[-1] == ("confirm", limit)
    assert len(trials) == len(set(trials)) <= 22


@given(st.floats(0.1, 10), st.floats(0.4, 900))
def test_a_limit_on_rate_is_found_within_five_percent(start, limit):
    finding, _ = search("rate", start, limit)
    assert limit / 1.05 <= finding.highest.level <= limit


def test_a_load_that_does_not_hold_is_lowered():
    finding, trials = search("concurrency", 1, limit=20, sustained=17)
    assert trials[-3:] == [("confirm", 20), ("confirm", 18), ("confirm", 16)]
    assert finding.highest.level == 16


@pytest.mark.parametrize("kind", ["concurrency", "rate"])
def test_the_search_ends_at_its_floor_and_its_ceiling(kind):
    assert search(kind, 4, limit=0)[0].highest is None
    finding, _ = search(kind, 4, limit=1000, ceiling=50)
    assert (finding.highest.level, finding.at_ceiling) == (50, True)


@pytest.mark.parametrize(
    "behaviour", [{"when_full": "refuse"}, {"when_full": "crawl", "crawl": 1.5}], ids=str
)
def test_a_servers_known_limit_is_found(serve, measure, behaviour):
    server = serve(first_token=0.3, slots=5, **behaviour)
    flags = "--concurrency 3 --duration 0.2 --confirm-duration 0.5"
    results = measure(server, f"--find-max --slo-latency 1.5 {flags}")
    assert results.finding.highest == Load(kind="concurrency", level=5)
    tried = [(stage.load.level, stage.passed) for stage in results.stages]
    assert tried == [(3, True), (6, False), (4, True), (5, True), (5, True)]
    assert results.stages[-1].phase == "confirm"
    assert results.stages[-1].seconds > 0.49


def test_a_search_gives_every_client_a_request(serve, measure):
    flags = "--find-max --slo-latency 60 --requests 2 --max-load 8 --confirm-duration 0.01"
    tried = [(stage.load.level, stage.sent) for stage in measure(serve(), flags).stages[:-1]]
    assert tried == [(1, 2), (2, 2), (4, 4), (8, 8)]


def test_a_target_that_nothing_meets_fails_the_command(serve, bench):
    output = bench(f"{serve(first_token=0.05).url} --find-max --slo-ttft 0.01 --requests 2", 1)
    assert "No load passed: first token within 0.01 s at p90." in output
