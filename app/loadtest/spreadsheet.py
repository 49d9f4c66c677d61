"""Results as CSV: a row for each load."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from headrace.app.loadtest.results import Results, Stage
from headrace.app.loadtest.wording import PERCENTILES, TIMES

_FIGURES = [name for name in Stage.model_fields if name not in ("phase", "load", *TIMES)]
_COLUMNS = [
    *("label", "url", "model", "started", "workload", "phase", "concurrency", "rate"),
    *_FIGURES,
    *(f"{time}_{percentile}" for time in TIMES for percentile in PERCENTILES),
]


def render_csv(runs: Sequence[Results]) -> str:
    text = io.StringIO()
    text.write("\ufeff")  # without it, Excel reads UTF-8 as the local code page
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    for results in runs:
        for stage in results.stages:
            writer.writerow({name: _cell(value) for name, value in _row(results, stage).items()})
    return text.getvalue()


def _row(results: Results, stage: Stage) -> dict[str, Any]:
    row = {
        "label": results.label,
        "url": results.url,
        "model": results.model,
        "started": results.started.isoformat(),
        "workload": str(results.workload),
        "phase": stage.phase,
        stage.load.kind: stage.load.level,
        **{name: getattr(stage, name) for name in _FIGURES},
        "failures": " | ".join(f"{count} × {cause}" for cause, count in stage.failures.items()),
    }
    for time in TIMES:
        for percentile, seconds in getattr(stage, time) or ():
            row[f"{time}_{percentile}"] = seconds
    return row


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value  # or a spreadsheet would run it as a formula
    return value
