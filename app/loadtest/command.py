"""One run of `headrace bench`, from its options to its files and exit status."""

import asyncio
import random
import sys
from collections.abc import Coroutine, Sequence
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from headrace.app.loadtest import terminal
from headrace.app.loadtest.bodies import DEFAULT_TOKENS, Bodies
from headrace.app.loadtest.client import Client
from headrace.app.loadtest.datasets import Dataset, Entry, read_dataset
from headrace.app.loadtest.driver import Trial, drive
from headrace.app.loadtest.errors import LoadTestError
from headrace.app.loadtest.options import Options
from headrace.app.loadtest.report import render_html
from headrace.app.loadtest.results import Load, Phase, Results, Workload, load_results
from headrace.app.loadtest.search import find_max
from headrace.app.loadtest.spreadsheet import render_csv
from headrace.app.loadtest.summary import summarize


def run_command(options: Options) -> int:
    """Returns the exit status."""
    shown = [load_results(path) for path in options.overlay or ()]
    results = _measure(options, options.url) if options.url else None
    if results:
        shown.insert(0, results)
    for each in shown:
        terminal.show_results(each)
    if results and options.json_file:
        _write(options.json_file, results.model_dump_json(indent=2) + "\n")
    if options.csv_file:
        _write(options.csv_file, render_csv(shown))
    if options.html_file:
        _write(options.html_file, render_html(shown))
    return _status(results) if results else 0


def _measure(options: Options, url: str) -> Results:
    client = Client(url, options.api_key, options.timeout, options.retries)
    dataset = (
        read_dataset(options.dataset, options.dataset_encoding) if options.dataset else Dataset()
    )
    for warning in dataset.warnings:
        terminal.warn(f"{options.dataset}: {warning}")
    results = Results(
        label=options.label or client.url.host_port_subcomponent or url,
        url=str(client.url),
        model=options.model or "",
        started=datetime.now(UTC).replace(microsecond=0),
        workload=_workload(options, dataset.entries),
        targets=options.targets(),
    )
    try:
        _run_loop(_run_stages(options, client, dataset.entries, results))
    except KeyboardInterrupt:
        if not results.stages:
            raise
        results.interrupted = True  # the finished stages are still worth keeping
    return results


def _workload(options: Options, entries: Sequence[Entry]) -> Workload:
    synthetic = not entries
    conversations = any(entry.messages for entry in entries)
    return Workload(
        endpoint=options.endpoint or ("chat" if conversations else "completions"),
        stream=options.stream,
        n=options.n,
        dataset=options.dataset.name if options.dataset else None,
        dataset_prompts=len(entries) or None,
        input_tokens=options.input_tokens or (DEFAULT_TOKENS if synthetic else None),
        prefix_tokens=options.prefix_tokens,
        output_tokens=options.output_tokens or (DEFAULT_TOKENS if synthetic else None),
        ignore_eos=synthetic if options.ignore_eos is None else options.ignore_eos,
        token_ids=options.token_ids,
        vocab_size=options.vocab_size,
        extra_body=options.extra_fields(),
        seed=random.getrandbits(32) if options.seed is None else options.seed,
    )


async def _run_stages(
    options: Options, client: Client, entries: Sequence[Entry], results: Results
) -> None:
    rng = random.Random(results.workload.seed)

    async def passes(load: Load, phase: Phase) -> bool:
        if phase == "confirm":
            trial = Trial(load, duration=options.confirm_duration)
        elif phase == "search" and load.kind == "concurrency" and options.requests:
            # With clients that send nothing, every load past the count would pass alike.
            trial = Trial(load, max(options.requests, int(load.level)))
        else:
            trial = Trial(load, options.requests, options.duration)
        async with terminal.progress(trial, phase):
            await drive(trial, client, bodies.series(), rng)
        results.stages.append(stage := summarize(trial, phase, results.targets))
        terminal.show_stage(stage)
        return bool(stage.passed)

    async with client:
        results.model = results.model or await client.first_model()
        bodies = Bodies(results.workload, results.model, entries)
        await _warm_up(client, bodies, options.warmup)
        if options.find_max:
            results.finding = await find_max(passes, options.loads()[0], options.max_load)
        else:
            for load in options.loads():
                await passes(load, "run")


async def _warm_up(client: Client, bodies: Bodies, count: int) -> None:
    """Also shows a wrong key, model or length at once, and not after a run of errors."""
    for body in islice(bodies.series(), count):
        if (sample := await client.send(body)).outcome == "error":
            hint = ""
            if isinstance(body.get("prompt"), list) and sample.cause.startswith(("400", "422")):
                hint = "\nThe prompt was token ids: see --vocab-size and --no-token-ids."
            raise LoadTestError(f"the warm-up request failed: {sample.cause}{hint}")


def _run_loop(work: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(work)
        return
    import uvloop

    from headrace.app.open_files import raise_open_file_limit

    raise_open_file_limit()
    uvloop.run(work)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise LoadTestError(f"cannot write {path}: {error.strerror}") from error


def _status(results: Results) -> int:
    if results.interrupted:
        return 130
    if results.finding:
        return 0 if results.finding.highest else 1
    return 0 if any(stage.succeeded for stage in results.stages) else 1
