"""Results as one HTML page that needs no script and no other file."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2

from headrace.app.loadtest import plots, wording
from headrace.app.loadtest.results import Results, Stage


def render_html(runs: Sequence[Results]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = files("headrace.app.loadtest").joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        runs=runs,
        headlines=list(map(_headline, runs)),
        unbounded=list(map(_limit_not_reached, runs)),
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


def _limit_not_reached(results: Results) -> bool:
    """The best load is the highest that was tried, and the server took all of it."""
    if results.finding:
        return results.finding.at_ceiling
    _, best = _headline(results)
    if best is None or any(stage.load.level > best.load.level for stage in results.stages):
        return False
    return best.succeeded == best.sent
