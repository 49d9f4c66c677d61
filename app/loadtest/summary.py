"""From a trial's samples to its figures."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable

from headrace.app.loadtest.client import Sample
from headrace.app.loadtest.driver import Trial
from headrace.app.loadtest.results import Phase, Spread, Stage, Targets

_CAUSES_KEPT = 5
_NUMBER_OR_ID = re.compile(r"(?<=\s)\S*\d\S*")  # not the status, which comes first


def summarize(trial: Trial, phase: Phase, targets: Targets | None) -> Stage:
    samples, seconds = trial.samples, trial.seconds
    outcomes = Counter(sample.outcome for sample in samples)
    served = [sample for sample in samples if sample.outcome == "succeeded"]
    good = sum(targets is None or _meets(sample, targets) for sample in served)
    input_tokens = _total([sample.input_tokens for sample in served])
    output_tokens = _total([sample.output_tokens for sample in served])
    return Stage(
        phase=phase,
        load=trial.load,
        seconds=seconds,
        sent=len(samples),
        succeeded=len(served),
        refused=outcomes["refused"],
        errors=outcomes["error"],
        retries=sum(sample.retries for sample in samples),
        cut_short=sum(sample.cut_short for sample in served),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests_per_second=len(served) / seconds,
        input_tokens_per_second=None if input_tokens is None else input_tokens / seconds,
        output_tokens_per_second=None if output_tokens is None else output_tokens / seconds,
        goodput=good / seconds,
        attainment=good / len(samples),
        passed=good >= _rank(targets.percentile, len(samples)) if targets else None,
        ttft=_spread(sample.ttft for sample in served),
        tpot=_spread(sample.tpot for sample in served),
        latency=_spread(sample.latency for sample in served),
        failures=_commonest([sample.cause for sample in samples if sample.outcome != "succeeded"]),
        client_cpu=trial.cpu_seconds / seconds,
    )


def _meets(sample: Sample, targets: Targets) -> bool:
    if targets.tpot and sample.output_tokens is None:
        return False  # unknown, unlike that of a one-token reply, which has nothing to miss
    pairs = (
        (sample.latency, targets.latency),
        (sample.ttft, targets.ttft),
        (sample.tpot, targets.tpot),
    )
    return all(value <= limit for value, limit in pairs if value and limit)


def _commonest(causes: list[str]) -> dict[str, int]:
    """Messages that differ only in their numbers are one cause, shown by the first of them."""
    examples: dict[str, str] = {}
    counts = Counter(examples.setdefault(_NUMBER_OR_ID.sub("", cause), cause) for cause in causes)
    return dict(counts.most_common(_CAUSES_KEPT))


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _rank(percentile: float, count: int) -> int:
    """Nearest rank, from 1. Rounding first keeps 99.9% of 1000 at 999."""
    return max(1, math.ceil(round(percentile * count / 100, 6)))


def _spread(values: Iterable[float | None]) -> Spread | None:
    if not (ordered := sorted(value for value in values if value is not None)):
        return None
    p90, p99 = (ordered[_rank(percentile, len(ordered)) - 1] for percentile in (90, 99))
    return Spread(median=statistics.median(ordered), p90=p90, p99=p99)
