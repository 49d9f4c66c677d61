"""Results as one HTML page that needs no script and no other file."""

import math
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from headrace.app.loadtest import plots, wording
from headrace.app.loadtest.results import Results, Stage

_KEEPING_UP, _FLAT = 0.75, 0.25
_CLEARLY_LOWER = 1.25  # between nearer loads, a change in throughput is mostly noise


def render_html(runs: Sequence[Results]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = files("headrace.app.loadtest").joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        runs=runs,
        headlines=list(map(_headline, runs)),
        unbounded=list(map(_nothing_higher_failed, runs)),
        limit_notes=list(map(_limit_note, runs)),
        views={
            percentile: [
                plot for time in wording.TIMES if (plot := plots.plot(runs, time, percentile))
            ]
            for percentile in wording.PERCENTILES
        },
        comparable=len({str(run.workload) for run in runs}) == 1,
        frame=plots,
        wording=wording,
    )


def _headline(results: Results) -> tuple[str, Stage | None]:
    """The stage that sums up a run, and why it does."""
    if results.finding:
        if results.finding.highest:
            return "Highest load that passes", results.stages[-1]
        return "No load passed", None
    if results.targets:
        passed = [stage for stage in results.stages if stage.passed]
        best = max(passed, key=lambda stage: stage.load.level, default=None)
        return "Highest load tried that passed" if best else "No load passed", best
    served = [stage for stage in results.stages if stage.succeeded]
    best = max(served, key=lambda stage: stage.requests_per_second, default=None)
    return "Load with the highest throughput" if best else "No request succeeded", best


def _nothing_higher_failed(results: Results) -> bool:
    """The best load is the highest that was tried, and the server took all of it."""
    if results.finding:
        return results.finding.at_ceiling
    _, best = _headline(results)
    if best is None or any(stage.load.level > best.load.level for stage in results.stages):
        return False
    return best.succeeded == best.sent


def _limit_note(results: Results) -> str | None:
    """Says how near the server was to its limit, where no higher load has shown that.

    A saturated server need not refuse anything: it may only queue, so throughput is the evidence.
    """
    _, best = _headline(results)
    if best is None or not _nothing_higher_failed(results):
        return None
    if best.load.kind == "rate" and best.requests_per_second < _KEEPING_UP * best.load.level:
        served = wording.number(best.requests_per_second)
        return f"The server finished only {served} requests a second, of the {best.load} sent."
    lower = [
        stage
        for stage in results.stages
        if stage.succeeded and stage.load.level * _CLEARLY_LOWER <= best.load.level
    ]
    if not lower:
        return "The limit is not known: that takes a second load, well apart from this one."
    before = max(lower, key=lambda stage: stage.load.level)
    load = best.load.level / before.load.level
    gain = best.requests_per_second / before.requests_per_second
    evidence = f"{load:.3g} times the load of {before.load} gave {gain:.2f} times the throughput"
    growth = math.log(gain, load)  # 1 if throughput kept pace with the load, and 0 if it was flat
    if growth >= _KEEPING_UP:
        return f"The limit was not reached: {evidence}, and no higher load was tried."
    if growth <= _FLAT:
        return f"The server was saturated: {evidence}."
    return f"Throughput was levelling off: {evidence}."
