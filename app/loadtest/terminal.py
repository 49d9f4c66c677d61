"""Progress on standard error, and the final tables on standard output."""

import asyncio
import io
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from headrace.app.loadtest import wording
from headrace.app.loadtest.driver import Trial
from headrace.app.loadtest.replies import printable
from headrace.app.loadtest.results import Load, Phase, Results, Stage

_REFRESH_SECONDS = 0.5


@asynccontextmanager
async def progress(trial: Trial, phase: Phase) -> AsyncIterator[None]:
    console = _console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(20),
        TimeElapsedColumn(),
        TextColumn("{task.fields[tally]}"),
        console=console,
        auto_refresh=False,
        transient=True,
    )
    task = bar.add_task(_heading(trial.load, phase), total=1, tally="")

    async def follow() -> None:
        start, seen, tokens, failed = time.perf_counter(), 0, 0, 0
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            for sample in trial.samples[seen:]:
                tokens += sample.output_tokens or 0
                failed += sample.outcome != "succeeded"
            seen, elapsed = len(trial.samples), time.perf_counter() - start
            share = seen / trial.requests if trial.requests else elapsed / (trial.duration or 1)
            tally = f"{seen} done, {trial.sent - seen} in flight, {failed} failed"
            tally += f", {tokens / elapsed:,.0f} tok/s"
            bar.update(task, completed=min(share, 0.99), tally=tally, refresh=True)

    if not console.is_terminal:
        yield
        return
    with bar:
        follower = asyncio.create_task(follow())
        try:
            yield
        finally:
            follower.cancel()


def show_stage(stage: Stage) -> None:
    terms = [
        f"{stage.succeeded} of {stage.sent} served",
        f"{wording.number(stage.output_tokens_per_second)} tok/s",
        f"p90 {wording.duration(stage.latency.p90)}" if stage.latency else "",
        wording.verdict(stage),
    ]
    line = f"{_heading(stage.load, stage.phase)}: {', '.join(filter(None, terms))}"
    _console(stderr=True).print(line, style="dim", soft_wrap=True)


def warn(message: str) -> None:
    _console(stderr=True).print(printable(message), style="yellow", soft_wrap=True)


def show_results(results: Results) -> None:
    console = _console()
    console.print()
    console.print(printable(f"{results.label}: {results.model}"), style="bold", soft_wrap=True)
    console.print(printable(str(results.workload)), soft_wrap=True)
    if results.targets:
        console.print(f"Target: {results.targets}", soft_wrap=True)
    for table in _rates(results), _times(results):
        # A folded or clipped figure is worse than a long line.
        needed = console.measure(table, options=console.options.update_width(1000)).maximum
        console.width = max(console.width, needed)
        console.print()
        console.print(table)
    console.print()
    for note in wording.caveats(results):
        console.print(printable(note), style="yellow", soft_wrap=True)
    if conclusion := wording.conclusion(results):
        console.print(conclusion, style="bold", soft_wrap=True)


def _rates(results: Results) -> Table:
    table = _table("Sent", "Refused", "Errors", "Req/s", "Goodput", "In\ntok/s", "Out\ntok/s")
    if results.targets:
        table.add_column("Target")
    for stage in results.stages:
        verdict = Text(wording.verdict(stage), "green" if stage.passed else "red")
        table.add_row(
            wording.stage_name(stage),
            *map(str, (stage.sent, stage.refused, stage.errors)),
            *wording.rates(stage),
            *([verdict] if verdict else []),
        )
    return table


def _times(results: Results) -> Table:
    table = _table("Time", *wording.PERCENTILES)
    for stage in results.stages:
        name = wording.stage_name(stage)
        for field, title in wording.TIMES.items():
            if times := getattr(stage, field):
                table.add_row(name, title, *wording.spread(times))
                name = ""
    return table


def _table(*headings: str) -> Table:
    table = Table(
        "Load", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _heading(load: Load, phase: Phase) -> str:
    return {"run": "", "search": "Trying ", "confirm": "Holding "}[phase] + str(load)


def _console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # a narrow locale must not cost a run its results
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
