"""Figures and findings in words, the same for the terminal and the report."""

from collections.abc import Sequence

from headrace.app.loadtest.results import Results, Spread, Stage

TIMES = {"ttft": "First token", "tpot": "Per token", "latency": "Total"}
PERCENTILES = ("median", "p90", "p99")

_ABSENT = "–"
_BUSY_CLIENT = 0.8


def number(value: float | None) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return _ABSENT
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{number(seconds)} s"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1e-3 else f"{number(seconds * 1e3)} ms"


def spread(times: Spread | None) -> list[str]:
    return [duration(getattr(times, name)) if times else _ABSENT for name in PERCENTILES]


def rates(stage: Stage) -> list[str]:
    tokens = stage.input_tokens_per_second, stage.output_tokens_per_second
    return [number(rate) for rate in (stage.requests_per_second, stage.goodput, *tokens)]


def stage_name(stage: Stage) -> str:
    return f"{stage.load}, held" if stage.phase == "confirm" else str(stage.load)


def verdict(stage: Stage) -> str:
    if stage.passed is None:
        return ""
    return f"{'pass' if stage.passed else 'fail'} {int(stage.attainment * 100 + 1e-9)}%"


def losses(stages: Sequence[Stage]) -> str | None:
    """Such as "16 of 26 requests were refused, and 2 failed". None if all were served."""
    sent = sum(stage.sent for stage in stages)
    refused, errors = sum(stage.refused for stage in stages), sum(stage.errors for stage in stages)
    if not refused:
        return f"{errors:,} of {sent:,} requests failed" if errors else None
    said = f"{refused:,} of {sent:,} requests {'was' if refused == 1 else 'were'} refused"
    return f"{said}, and {errors:,} failed" if errors else said


def conclusion(results: Results) -> str | None:
    if not results.finding:
        return None
    if not (highest := results.finding.highest):
        return f"No load passed: {results.targets}."
    beyond = " The search stopped at --max-load, so a higher load may pass too."
    return (
        f"Highest load that passes: {highest}, with {results.targets}, "
        f"held for {results.stages[-1].seconds:.0f} s."
    ) + (beyond if results.finding.at_ceiling else "")


def caveats(results: Results) -> list[str]:
    """What a reader must know before trusting the figures."""
    stages = results.stages
    notes = [
        f"At {stage.load}, {count} of {stage.sent} failed with {cause!r}."
        for stage in stages
        for cause, count in stage.failures.items()
    ]
    notes += [
        f"At {stage.load}, only {stage.sent} had a request to send: raise --requests."
        for stage in stages
        if stage.load.kind == "concurrency" and stage.sent < stage.load.level
    ]
    prompts, sent = results.workload.dataset_prompts, sum(stage.sent for stage in stages)
    if prompts and sent > prompts:
        notes.append(
            f"{sent} requests came from {prompts} prompts: the server may have cached the repeats."
        )
    if retries := sum(stage.retries for stage in stages):
        notes.append(f"Retries: {retries}. Their waits are part of the times.")
    if short := sum(stage.cut_short for stage in stages):
        notes.append(f"Replies with fewer tokens than asked for, despite ignore_eos: {short}.")
    if any(stage.output_tokens is None for stage in stages):
        notes.append("The server did not report its usage, so token figures are missing.")
    if any(stage.client_cpu > _BUSY_CLIENT and stage.seconds > 1 for stage in stages):
        notes.append("The load tester's own core was nearly full: it may have been the limit.")
    if results.interrupted:
        notes.append("The run was interrupted. Only the loads that had finished are shown.")
    return notes
