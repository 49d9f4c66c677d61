"""Run five workloads through `headrace bench` against Headrace and its peers, in turns.

    python -m benchmarks.compare llama-server=http://127.0.0.1:8080 vLLM=http://127.0.0.1:8001

The peers must be running, with the same model and without speculation. The table, the plot and
how they were made replace the marked part of docs/performance.md.
"""

import argparse
import json
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from html import escape
from importlib import metadata
from pathlib import Path

import httpx
import psutil

from benchmarks.serving import HEADRACE, ROOT, own_server
from headrace.app.loadtest.results import load_results
from headrace.app.loadtest.wording import caveats, number
from headrace.app.version import version

OURS = "Headrace"
BEGIN, END = "<!-- compare:begin -->", "<!-- compare:end -->"
COLOURS = ("#0b72c4", "#cf5f08", "#0d8a6a", "#9a4bc9", "#c93670", "#77701a")

GREEDY: dict[str, float] = {"temperature": 0}
SAMPLED: dict[str, float] = {
    "temperature": 0.8,
    "top_p": 0.95,
    "top_k": 0,
    "min_p": 0,
    "logprobs": 5,
}
WORKLOADS = {  # clients, requests, shared prefix, own prompt, output, sampling
    "single": (1, 3, 0, 128, 128, GREEDY),
    "batch": (16, 32, 0, 128, 128, GREEDY),
    "logprobs": (16, 32, 0, 128, 128, SAMPLED),
    "long": (4, 8, 0, 1024, 32, GREEDY),
    "prefix": (8, 24, 1024, 32, 64, GREEDY),
}

Outcome = float | str  # output tokens a second, or the cause of a failure
Table = dict[str, dict[str, Outcome]]  # by workload, then by server


def bench_flags(workload: str) -> list[str]:
    clients, requests, shared, prompt, output, sampling = WORKLOADS[workload]
    flags = f"--concurrency {clients} --requests {requests} --input-tokens {prompt}"
    flags += f" --prefix-tokens {shared}" if shared else ""
    return [*flags.split(), "--output-tokens", str(output), "--extra-body", json.dumps(sampling)]


def run_round(url: str, workload: str, *changes: str) -> Outcome:
    """A round counts only if every request returned all the tokens that it asked for."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        flags = [*bench_flags(workload), *changes, "--json", str(path)]
        run = subprocess.run(
            [*HEADRACE, "bench", url, *flags], cwd=ROOT, capture_output=True, text=True
        )
        if not path.exists():
            return " ".join(run.stderr.split()).removeprefix("error: ")[-300:]
        results = load_results(path)
    (stage,) = results.stages
    if stage.succeeded < stage.sent or stage.cut_short or not stage.output_tokens_per_second:
        return next(iter(caveats(results)), "no tokens")
    return stage.output_tokens_per_second


def measure(
    servers: dict[str, str], workload: str, rounds: int, *changes: str
) -> dict[str, Outcome]:
    """`changes` are flags of `headrace bench`, which replace the workload's own."""
    speeds: dict[str, list[float]] = {name: [] for name in servers}
    failures: dict[str, str] = {}
    names = list(servers)
    for index in range(rounds):
        first = index % len(names)  # so that a drift in the machine's speed favours nobody
        for name in names[first:] + names[:first]:
            if name in failures:
                continue
            outcome = run_round(servers[name], workload, "--warmup", str(int(index == 0)), *changes)
            if isinstance(outcome, str):
                failures[name] = outcome
            else:
                speeds[name].append(outcome)
            print(f"{workload}, round {index + 1}, {name}: {cell(outcome)}", file=sys.stderr)
    return {name: failures.get(name) or statistics.median(speeds[name]) for name in names}


def fetch(url: str, path: str) -> dict[str, object]:
    with suppress(httpx.HTTPError, ValueError, TypeError):
        reply = httpx.get(url.rstrip("/").removesuffix("/v1") + path, trust_env=False)
        return dict(reply.raise_for_status().json())
    return {}


def server_version(url: str) -> str:
    """As vLLM and llama-server state it."""
    found = fetch(url, "/version").get("version") or fetch(url, "/props").get("build_info")
    return str(found or "(version not stated)")


def hardware() -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = named[1]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {cores} cores, {memory:.0f} GiB, {platform.system()} {platform.machine()}"


def cell(outcome: Outcome) -> str:
    return "failed" if isinstance(outcome, str) else number(outcome)


def ratio(row: dict[str, Outcome]) -> float | None:
    peers = [speed for name, speed in row.items() if name != OURS and not isinstance(speed, str)]
    ours = row[OURS]
    return ours / max(peers) if peers and not isinstance(ours, str) else None


def markdown_table(table: Table) -> list[str]:
    names = list(next(iter(table.values())))
    ratios = {workload: value for workload, row in table.items() if (value := ratio(row))}
    rows = [
        ["workload", "clients, prompt, output", *names, "to the fastest peer"],
        ["---", "---", *["---:"] * (len(names) + 1)],
    ]
    for workload, row in table.items():
        clients, _, shared, prompt, output, _ = WORKLOADS[workload]
        shape = f"{clients}, {f'{shared} shared + ' if shared else ''}{prompt}, {output}"
        lead = f"{ratios[workload]:.2f}×" if workload in ratios else "–"
        rows.append([workload, shape, *map(cell, row.values()), lead])
    if ratios:
        scope = "" if len(ratios) == len(table) else f" of {', '.join(ratios)}"
        mean = statistics.geometric_mean(ratios.values())
        rows.append([f"geometric mean{scope}", *[""] * (len(names) + 1), f"**{mean:.2f}×**"])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    failures = [
        f"- {name} failed {workload}: `{cause.replace('`', '').replace('<!--', '')}`"
        for workload, row in table.items()
        for name, cause in row.items()
        if isinstance(cause, str)
    ]
    return [*lines, "", *failures] if failures else lines


def svg_plot(table: Table) -> str:
    """Bars on a card of their own, which reads on a light page and on a dark one."""
    shapes, y = [], 48
    for workload, row in table.items():
        best = max((speed for speed in row.values() if not isinstance(speed, str)), default=1)
        shapes.append(f'<text x="20" y="{y + 13}" font-weight="600">{workload}</text>')
        for index, (name, outcome) in enumerate(row.items()):
            width = 0 if isinstance(outcome, str) else round(450 * outcome / best)
            colour = COLOURS[index % len(COLOURS)]
            shapes += [
                f'<text x="200" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="208" y="{y}" width="{width}" height="17" rx="3" fill="{colour}"/>',
                f'<text x="{214 + width}" y="{y + 13}">{cell(outcome)}</text>',
            ]
            y += 21
        y += 14
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {y}" width="720"'
            ' font-family="system-ui, sans-serif" font-size="13" fill="#17202b">',
            '<rect width="100%" height="100%" rx="10" fill="#f5f6f8"/>',
            '<text x="20" y="28">Output tokens per second, each workload on its own scale</text>',
            *shapes,
            "</svg>\n",
        ]
    )


def section(table: Table, versions: dict[str, str], plot: str, args: argparse.Namespace) -> str:
    commands = dict(args.command)
    if not args.url:
        commands[OURS] = shlex.join(["headrace", "serve", args.model, *args.serve_flags])
    lines = [
        f"Output tokens per second on {args.model}: the median of {args.rounds} "
        f"{'round' if args.rounds == 1 else 'rounds'}, with the servers taking turns.",
        "",
        *markdown_table(table),
        "",
        f"![Output tokens per second, by workload and server]({plot})",
        "",
        f"Measured on {datetime.now(UTC):%Y-%m-%d}, on {hardware()}.",
        f"Versions: {'; '.join(f'{name} {text}' for name, text in versions.items())}.",
        "",
        "```sh",
        *(f"{commands[name]}  # {name}" for name in versions if name in commands),
        *(f"headrace bench URL {shlex.join(bench_flags(name))}  # {name}" for name in table),
        "```",
    ]
    return "\n".join(lines)


def around_section(page: Path) -> tuple[str, str]:
    text = page.read_text(encoding="utf-8") if page.exists() else f"{BEGIN}{END}\n"
    before, _, rest = text.partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        sys.exit(f"{page} needs the line {BEGIN}, and after it {END}")
    return before + BEGIN, END + after


def named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("peers", nargs="*", type=named, metavar="NAME=URL")
    add("--url", help="a running Headrace; by default one is started")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="what every server holds")
    add("--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--threads 2'")
    add("--workload", action="append", choices=WORKLOADS, help="repeatable; default: all")
    add("--rounds", type=int, default=3)
    add("--output", type=Path, default=ROOT / "docs/performance.md")
    add("--plot", type=Path, help="default: beside the output, ending in -compare.svg")
    notes = {"--command": "how a server was started", "--version": "if a server states none"}
    for flag, text in notes.items():
        add(flag, action="append", type=named, default=[], metavar="NAME=TEXT", help=text)
    args = parser.parse_args()
    args.plot = args.plot or args.output.with_name(f"{args.output.stem}-compare.svg")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len({OURS, *dict(args.peers)}) <= len(args.peers):
        parser.error(f"each peer needs a name of its own, other than {OURS}")
    if not (args.output.parent.is_dir() and args.plot.parent.is_dir()):
        parser.error("the folder of --output or --plot does not exist")
    return args


def main() -> None:
    args = parse_arguments()
    around_section(args.output)  # fails now, and not after the measurements
    versions = {OURS: f"{version()} (torch {metadata.version('torch')})"}
    versions |= {name: server_version(url) for name, url in args.peers} | dict(args.version)
    with nullcontext(args.url) if args.url else own_server([args.model, *args.serve_flags]) as url:
        servers = {OURS: url, **dict(args.peers)}
        table = {name: measure(servers, name, args.rounds) for name in args.workload or WORKLOADS}
    link = Path(os.path.relpath(args.plot, args.output.parent)).as_posix()
    print(text := section(table, versions, link, args))
    before, after = around_section(args.output)
    args.plot.write_text(svg_plot(table), encoding="utf-8")
    args.output.write_text(f"{before}\n{text}\n{after}", encoding="utf-8")
    if any(isinstance(row[OURS], str) for row in table.values()):
        sys.exit(f"{OURS} failed a workload")


if __name__ == "__main__":
    main()
