"""What a server of its own does past its capacity, and whether one key's flood harms another.

    python -m benchmarks.overload

Every request is a fresh prompt of 128 tokens, and 128 tokens of output. Capacity is the rate of a
closed loop of --max-num-seqs clients. The exit status is 1 if a figure misses its target.
"""

import argparse
import asyncio
import math
import random
import secrets
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import openai
import uvloop

from benchmarks.serving import own_server, read_metrics
from headrace.app.loadtest.bodies import Bodies, Body
from headrace.app.loadtest.client import Client, Sample
from headrace.app.loadtest.driver import Trial, drive
from headrace.app.loadtest.results import Load, Stage, Workload
from headrace.app.loadtest.summary import summarize

TOKENS = 128
OVERLOAD = 3  # times capacity
LIGHT_INTERVAL = 2.0  # seconds between the requests of the key that does not flood
PHASES = ("overload", "half", "burst", "flood")
LATE_REFUSALS = "headrace_refusals_total wait_expired"


class TimingClient(Client):
    """Times refusals too."""

    async def send(self, body: Body, due: float | None = None, *, trace: bool = False) -> Sample:
        due = time.perf_counter() if due is None else due
        sample = await super().send(body, due, trace=trace)
        sample.latency = time.perf_counter() - due
        return sample


@dataclass
class Bench:
    url: str
    keys: dict[str, str]
    args: argparse.Namespace
    missed: int = 0

    def show(
        self, name: str, value: float, low: float | None = None, high: float | None = None
    ) -> None:
        target = ""
        if low is not None or high is not None:
            met = (low is None or value >= low) and (high is None or value <= high)
            self.missed += not met
            target = f"at least {low:g}" if high is None else f"at most {high:g}"
            target += "" if met else ": MISSED"
        print(f"  {name:52}{value:9.4g}  {target}".rstrip(), flush=True)

    def bodies(self) -> Iterator[Body]:
        seed = random.getrandbits(32)
        workload = Workload(
            input_tokens=TOKENS, output_tokens=TOKENS, extra_body={"temperature": 0}, seed=seed
        )
        return Bodies(workload, self.args.model).series()

    async def hold(self, trial: Trial) -> Stage:
        async with TimingClient(self.url, self.keys["heavy"]) as client:
            await drive(trial, client, self.bodies(), random.Random(self.args.seed))
        return summarize(trial, "run", None)

    def arrivals(self, rate: float) -> Trial:
        return Trial(Load(kind="rate", level=rate), duration=self.args.seconds)

    async def capacity(self) -> Stage:
        places = int((await read_metrics(self.url))["headrace_max_running_sequences"])
        print(f"Capacity: {places} clients in a closed loop")
        await self.hold(Trial(Load(kind="concurrency", level=1), 1))  # a warm-up
        load = Load(kind="concurrency", level=places)
        stage = await self.hold(Trial(load, places * self.args.rounds))
        if stage.succeeded < stage.sent:
            sys.exit(f"capacity could not be measured: {stage.failures}")
        self.show("requests a second", stage.requests_per_second)
        self.show("output tokens a second", stage.output_tokens_per_second or 0)
        self.show("median time per token, ms", 1e3 * time_per_token(stage))
        return stage

    async def overload(self, capacity: Stage) -> None:
        print(f"Poisson arrivals at {OVERLOAD} times capacity, for {self.args.seconds:g} s")
        late = -(await read_metrics(self.url))[LATE_REFUSALS]
        stage = await self.hold(trial := self.arrivals(OVERLOAD * capacity.requests_per_second))
        late += (await read_metrics(self.url))[LATE_REFUSALS]
        in_time = self.args.max_wait + 0.5
        waits = [sample.ttft for sample in trial.samples if sample.ttft is not None]
        refusals = [sample.latency for sample in trial.samples if sample.outcome == "refused"]
        passed = stage.sent - stage.refused + late
        self.show("sent", stage.sent)
        self.show("served", stage.succeeded)
        self.show("refused", stage.refused)
        self.show("output tokens a second, to the last reply", stage.output_tokens_per_second or 0)
        share = stage.requests_per_second / capacity.requests_per_second
        self.show("  as a share of capacity, %", 100 * share, low=90)
        self.show("median time per token, ms", 1e3 * time_per_token(stage))
        self.show(
            "  to that at capacity", time_per_token(stage) / time_per_token(capacity), high=1.5
        )
        self.show("first token at p99, s", stage.ttft.p99 if stage.ttft else math.nan)
        timely = percent(sum(wait <= in_time for wait in waits), len(waits))
        self.show(f"first token within {in_time:g} s, % of the served", timely, low=99)
        self.show("median refusal, ms", 1e3 * median(refusals), high=50)
        self.show("late refusals, % of those that passed", percent(late, passed), high=2)
        self.show("errors, and replies cut short", stage.errors + stage.cut_short, high=0)

    async def half(self, capacity: Stage) -> None:
        print(f"Poisson arrivals at half capacity, for {self.args.seconds:g} s")
        stage = await self.hold(self.arrivals(capacity.requests_per_second / 2))
        self.show("sent", stage.sent)
        self.show("refused, %", percent(stage.refused, stage.sent), high=1)
        self.show("errors, and replies cut short", stage.errors + stage.cut_short, high=0)

    async def burst(self, capacity: Stage) -> None:
        size = round(self.args.burst * capacity.load.level)
        print(f"A burst of {size} from the OpenAI SDK, with its default retries")
        bodies, start = self.bodies(), time.perf_counter()

        async def retries_taken(body: Body) -> int | None:
            try:
                reply = await sdk.completions.with_raw_response.create(
                    model=body["model"],
                    prompt=body["prompt"],
                    max_tokens=TOKENS,
                    temperature=0,
                    extra_body={"ignore_eos": True},
                )
            except openai.APIError:
                return None
            return reply.retries_taken

        async with openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=self.keys["heavy"]) as sdk:
            retries = await asyncio.gather(*(retries_taken(next(bodies)) for _ in range(size)))
        for count in range(openai.DEFAULT_MAX_RETRIES + 1):
            self.show(f"served on attempt {count + 1}", retries.count(count))
        self.show("not served", retries.count(None), high=0)
        self.show("seconds to the last reply", time.perf_counter() - start)

    async def flood(self, capacity: Stage) -> None:
        print(f"One key at {OVERLOAD} times capacity, another every {LIGHT_INTERVAL:g} s")
        bodies = self.bodies()

        async def send_after(turn: int) -> Sample:
            await asyncio.sleep(turn * LIGHT_INTERVAL)
            return await client.send(next(bodies))

        async with Client(self.url, self.keys["light"]) as client:
            turns = range(1, math.ceil(self.args.seconds / LIGHT_INTERVAL))
            heavy, light = await asyncio.gather(
                self.hold(self.arrivals(OVERLOAD * capacity.requests_per_second)),
                asyncio.gather(*map(send_after, turns)),
            )
        waits = [sample.ttft for sample in light if sample.ttft is not None]
        self.show("flooding key: served", heavy.succeeded)
        self.show("flooding key: refused", heavy.refused)
        self.show("flooding key: errors", heavy.errors + heavy.cut_short, high=0)
        self.show("other key: sent", len(light))
        self.show("other key: refused or failed", len(light) - len(waits), high=0)
        for cause in {sample.cause for sample in light if sample.cause}:
            print(f"    {cause}")
        self.show("other key: median first token, s", median(waits), high=1)
        self.show("other key: slowest first token, s", max(waits, default=math.nan))


def time_per_token(stage: Stage) -> float:
    return stage.tpot.median if stage.tpot else math.nan


def median(values: Iterable[float]) -> float:
    return statistics.median(list(values) or [math.nan])


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else math.nan


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--serve-flags", type=shlex.split, default=[], help="as in --serve-flags='--threads 2'")
    add("--max-wait", type=float, default=2.0)
    add("--seconds", type=float, default=30.0, help="of each load")
    add("--rounds", type=int, default=4, help="requests from each client, to measure capacity")
    add("--burst", type=float, default=3.0, help="its size, in multiples of --max-num-seqs")
    add("--phase", action="append", choices=PHASES, help="repeatable; default: all")
    add("--seed", type=int, default=0, help="of the arrival times")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    keys = {name: secrets.token_hex() for name in ("heavy", "light")}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "keys.toml")
        file.write_text("".join(f'[[key]]\nname = "{n}"\nkey = "{k}"\n' for n, k in keys.items()))
        flags = [args.model, "--keys", str(file), "--public-metrics", *args.serve_flags]
        # A closed loop starts as a burst, of which a short --max-wait would refuse a part.
        with own_server([*flags, "--max-wait", "600"]) as url:
            capacity = uvloop.run(Bench(url, keys, args).capacity())
        with own_server([*flags, "--max-wait", str(args.max_wait)]) as url:
            bench = Bench(url, keys, args)
            for phase in args.phase or PHASES:
                uvloop.run(getattr(bench, phase)(capacity))
    if bench.missed:
        sys.exit(f"targets missed: {bench.missed}")


if __name__ == "__main__":
    main()
