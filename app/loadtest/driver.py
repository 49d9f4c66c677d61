"""Holding one load on a server: a closed loop of clients, or an open loop of arrivals."""

import asyncio
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from headrace.app.loadtest.bodies import Body
from headrace.app.loadtest.client import Client, Sample
from headrace.app.loadtest.results import Load

_REQUESTS_PER_CLIENT, _FEWEST_REQUESTS = 4, 16
_OPEN_LOOP_SECONDS = 30.0
_PAUSE_AFTER_FAILURE = 0.1  # or a refused client would spin, and take the server's cores


@dataclass
class Trial:
    """A load, for a count or a duration. It fills as it runs, so a display can follow it."""

    load: Load
    requests: int | None = None
    duration: float | None = None
    sent: int = 0
    samples: list[Sample] = field(default_factory=list)
    seconds: float = 0.0  # to the last reply
    cpu_seconds: float = 0.0

    def __post_init__(self) -> None:
        level = self.load.level
        if self.load.kind == "rate":
            seconds = self.duration or _OPEN_LOOP_SECONDS
            self.requests = self.requests or max(1, round(level * seconds))
        elif not self.requests and not self.duration:
            self.requests = max(_FEWEST_REQUESTS, _REQUESTS_PER_CLIENT * int(level))


async def drive(trial: Trial, client: Client, bodies: Iterator[Body], rng: random.Random) -> None:
    """Sending stops at the count or the duration. Requests in flight then finish, and count."""
    start, cpu_start = time.perf_counter(), time.process_time()
    bodies = islice(bodies, trial.requests)

    async def send(body: Body, due: float | None = None) -> Sample:
        trial.sent += 1
        trial.samples.append(sample := await client.send(body, due))
        trial.seconds = time.perf_counter() - start
        return sample

    async def send_in_turn() -> None:
        end = start + (trial.duration or math.inf)
        for body in bodies:
            if (await send(body)).outcome != "succeeded":
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            if time.perf_counter() >= end:
                return

    span = 0.0
    async with asyncio.TaskGroup() as tasks:
        if trial.load.kind == "concurrency":
            for _ in range(int(trial.load.level)):
                tasks.create_task(send_in_turn())
        else:
            count = trial.requests or 0
            span = count / trial.load.level
            for offset, body in zip(arrivals(count, span, rng), bodies, strict=True):
                # A coarse timer can fire early, and an early send would flatter the server.
                while (wait := start + offset - time.perf_counter()) > 0:
                    await asyncio.sleep(max(wait, 0.001))
                tasks.create_task(send(body, start + offset))
    trial.seconds = max(trial.seconds, span)
    trial.cpu_seconds = time.process_time() - cpu_start


def arrivals(count: int, span: float, rng: random.Random) -> Iterator[float]:
    """A Poisson process, given that it has `count` arrivals in `span` seconds.

    Fixing the count keeps the bursts, and makes a short trial offer the rate that it claims.
    """
    now = 0.0
    for left in range(count, 0, -1):
        now += (span - now) * (1 - rng.random() ** (1 / left))  # the least of `left` uniform draws
        yield now
