"""Accounts for every millisecond of a step of the CPU server, under load through HTTP.

    python -m benchmarks.profile_step [WORKLOAD ...] [--model MODEL] [--quantization int8]

One clock runs from the planning of a step to the planning of the next, and is charged to
whichever part is running, so the parts add up to the step. The gateway and the client work
meanwhile, on cores that the kernels wanted: their processor time is listed apart.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from typing import Any

import psutil
import uvloop

from benchmarks.compare import WORKLOADS, bench_flags
from benchmarks.serving import HEADRACE
from headrace.app.gateway.catalog import Catalog
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Keyring
from headrace.app.http.listener import bind
from headrace.app.process.service import Service
from headrace.app.settings import Settings
from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.backend import CpuBackend
from headrace.engine.core.loop import EngineLoop
from headrace.engine.decoding.detokenizer import Detokenizer
from headrace.engine.frontend.engine import Engine
from headrace.engine.worker.runner import Runner
from headrace.engine.worker.step import Step

NATIVE_CALL = "native calls: entry, exit, GIL"
# What to watch, the part that it is, and the part that follows it (None: the one before).
WATCHED = [
    (EngineLoop, "next_step", "scheduler: plan", "hand-off to the worker"),
    (Runner, "advance", "runner: Python and torch", "hand-off to the event loop"),
    (CpuBackend, "embed", "kernels: embed", None),
    (_native.Program, "run", NATIVE_CALL, None),
    (CpuBackend, "sample", "kernels: sample", None),
    (EngineLoop, "commit", "scheduler: commit", "between steps"),
    (Detokenizer, "push", "detokenizer", None),
]
EVENT_LOOP_PARTS = ("scheduler: plan", "scheduler: commit", "detokenizer")
KINDS = ("decode", "with prefill")


class Ledger:
    def __init__(self, backend: CpuBackend) -> None:
        self.seconds: dict[str, defaultdict[str, float]] = {}  # by kind of step, then by part
        self.steps: Counter[str] = Counter()
        self._machine = backend.machine
        self._open: defaultdict[str, float] = defaultdict(float)  # of the step under way
        self._part, self._since, self._kind = "", 0.0, KINDS[0]
        for watched in WATCHED:
            self._watch(*watched)

    def reset(self) -> None:
        self.seconds = {kind: defaultdict(float) for kind in KINDS}
        self.steps.clear()
        self._open.clear()
        self._machine.take_profile()
        self._part = ""

    def _switch(self, part: str) -> str:
        now, before = time.perf_counter(), self._part
        if before:
            self._open[before] += now - self._since
        self._part, self._since = part, now
        return before

    def _watch(self, owner: type, method: str, part: str, following: str | None) -> None:
        original = getattr(owner, method)

        def watched(*arguments: Any) -> Any:
            before = self._switch(part)
            result = original(*arguments)
            self._switch(following or before)
            if isinstance(result, Step):
                self._kind = KINDS[any(len(s.token_ids) > 1 + s.drafts for s in result.spans)]
            elif method == "commit":
                self._close_step()
            return result

        setattr(owner, method, watched)

    def _close_step(self) -> None:
        for stage, seconds in self._machine.take_profile().items():
            self._open[f"kernels: {stage}"] += seconds
            self._open[NATIVE_CALL] -= seconds
        for part, seconds in self._open.items():
            self.seconds[self._kind][part] += seconds
        self.steps[self._kind] += 1
        self._open.clear()


async def profile(ledger: Ledger, url: str, workload: str) -> None:
    ledger.reset()
    command = [*HEADRACE, "bench", url, *bench_flags(workload), "--warmup", "0"]
    client = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while not ledger.steps and client.poll() is None:  # leaves out the client's own start
        await asyncio.sleep(0.01)
    loop_began = time.thread_time()
    client_began = sum(os.times()[2:4]) + (sum(client.cpu_times()[:2]) if ledger.steps else 0)
    _, complaint = await asyncio.to_thread(client.communicate)
    if client.returncode:
        sys.exit(complaint.decode())

    scheduling = sum(ledger.seconds[kind][part] for kind in KINDS for part in EVENT_LOOP_PARTS)
    meanwhile = {
        "gateway: HTTP, SSE, metrics": time.thread_time() - loop_began - scheduling,
        "client": sum(os.times()[2:4]) - client_began,
    }
    report(workload, ledger, meanwhile)


def report(workload: str, ledger: Ledger, meanwhile: dict[str, float]) -> None:
    def line(name: str, by_kind: list[float]) -> None:
        each = (1e3 * s / (ledger.steps[kind] or 1) for s, kind in zip(by_kind, KINDS, strict=True))
        print(f"  {name:34}{''.join(f'{ms:20.3f}' for ms in each)}{sum(by_kind) / total:10.1%}")

    totals = [sum(ledger.seconds[kind].values()) for kind in KINDS]
    total = sum(totals)
    heads = "".join(f"{f'{ledger.steps[kind]} {kind}':>20}" for kind in KINDS)
    print(f"\n{workload + ': ms a step':36}{heads}{'of all':>10}")
    for part in sorted({part for parts in ledger.seconds.values() for part in parts}):
        line(part, [ledger.seconds[kind][part] for kind in KINDS])
    line("step", totals)
    for name, seconds in meanwhile.items():
        mean = 1e3 * seconds / ledger.steps.total()
        print(f"  meanwhile, {name}: {mean:.3f} ms of one core a step ({seconds / total:.1%})")


async def serve_and_profile(settings: Settings, workloads: list[str]) -> None:
    with Engine(**settings.engine_options()) as engine, bind(settings) as listener:
        assert isinstance(engine.core.runner.backend, CpuBackend)
        ledger, ready = Ledger(engine.core.runner.backend), asyncio.Event()
        service = Service(Gateway(Catalog.of(engine, settings), settings, Keyring()), listener)
        serving = asyncio.create_task(service.run(ready.set))
        await ready.wait()
        for workload in workloads:
            await profile(ledger, f"http://127.0.0.1:{listener.getsockname()[1]}", workload)
        service.stop()
        await serving


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8"])
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(unknown)}")
    settings = Settings(
        model=options.model, backend="cpu", quantization=options.quantization, port=0
    )
    uvloop.run(serve_and_profile(settings, options.workloads or list(WORKLOADS)))


if __name__ == "__main__":
    main()
