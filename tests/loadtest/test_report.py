"""What the report's headline admits, and the labels of its points."""

from itertools import combinations
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from headrace.app.loadtest.report import render_html
from headrace.app.loadtest.results import Finding, Load, load_results

STORED = load_results(Path(__file__).with_name("results-v1.json"))
NOT_REACHED = "limit was not reached"
AT_CEILING = Finding(highest=Load(kind="concurrency", level=4), at_ceiling=True)


def stage(level, rate, sent=8, refused=0, errors=0, passed=None, kind="concurrency"):
    counts = {"sent": sent, "refused": refused, "errors": errors}
    figures = {"succeeded": sent - refused - errors, "requests_per_second": rate, "passed": passed}
    load = {"load": Load(kind=kind, level=level), "output_tokens_per_second": 5 * rate}
    return STORED.stages[0].model_copy(update=counts | figures | load)


def page(*stages, targets=None, finding=None):
    run = STORED.model_copy(update={"stages": stages, "targets": targets, "finding": finding})
    return BeautifulSoup(render_html([run]), "html.parser")


def headline(*stages, **options):
    return " ".join(page(*stages, **options).article.get_text(" ").split())


def test_refusals_are_in_the_headline():
    text = headline(stage(1, 2, sent=2), stage(24, 9, sent=24, refused=16))
    assert "At this load, 16 of 24 requests were refused" in text
    assert "Over the whole run, 16 of 26 requests were refused" in text
    assert NOT_REACHED not in text
    assert "7 of 8 requests were refused, and 1 failed" in headline(stage(1, 0, 8, 7, 1))
    assert "refused" not in headline(stage(1, 2))


@pytest.mark.parametrize(
    ("stages", "options", "reached"),
    [
        ([stage(1, 2), stage(4, 7)], {}, False),
        ([stage(1, 7), stage(4, 2)], {}, True),
        ([stage(1, 2, passed=True), stage(4, 7, passed=True)], {"targets": STORED.targets}, False),
        ([stage(1, 2, passed=True), stage(4, 7, passed=False)], {"targets": STORED.targets}, True),
        ([stage(1, 2), stage(4, 7)], {"finding": AT_CEILING}, False),
        ([stage(1, 7), stage(4, 7.1)], {"finding": AT_CEILING}, True),
    ],
)
def test_the_headline_says_if_the_limit_was_never_reached(stages, options, reached):
    assert (NOT_REACHED not in headline(*stages, **options)) == reached


@pytest.mark.parametrize(
    ("stages", "verdict"),
    [
        ([stage(1, 2), stage(16, 7), stage(64, 7.1)], "saturated: 4 times the load of 16 clients"),
        ([stage(16, 7), stage(60, 7), stage(64, 7.6)], "saturated"),
        ([stage(1, 2), stage(64, 12)], "levelling off"),
        ([stage(20, 3, kind="rate")], "only 3.00 requests a second, of the 20 req/s sent"),
        ([stage(1, 1, kind="rate"), stage(20, 12, kind="rate")], "only 12.0 requests"),
        ([stage(512, 7)], "not known"),
    ],
)
def test_a_server_that_only_queues_is_not_said_to_be_short_of_its_limit(stages, verdict):
    assert verdict in headline(*stages)
    assert NOT_REACHED not in headline(*stages)


def test_points_are_labelled_with_their_loads_and_no_label_covers_another():
    plot = page(stage(1, 2), stage(16, 7), stage(32, 7), stage(64, 7.1)).svg
    labels = plot.select("text.load")
    assert [label.text for label in labels] == ["1", "16", "32", "64"]
    for a, b in combinations(labels, 2):
        assert abs(float(a["x"]) - float(b["x"])) >= 13 or abs(float(a["y"]) - float(b["y"])) >= 11
