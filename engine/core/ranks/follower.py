"""A rank other than 0: it starts as rank 0 does, and then runs the steps that it is sent."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

from headrace.engine.backends.base import Backend
from headrace.engine.backends.parallel.backend import ShardedBackend
from headrace.engine.backends.parallel.group import RankGroup
from headrace.engine.backends.shard import Shard
from headrace.engine.core.ranks.blocks import BlockServer
from headrace.engine.core.ranks.processes import Failure
from headrace.engine.core.startup import start_runtime
from headrace.engine.errors import StartupError
from headrace.engine.models.base import Model
from headrace.engine.models.loader import load_model
from headrace.engine.options import EngineOptions
from headrace.engine.worker.runner import Runner
from headrace.engine.worker.step import Step, StepOutput


def follow(leader: Connection, side: Connection) -> None:
    """Returns only when rank 0 has gone, or has been told of a failure."""
    rank, blocks = 0, BlockServer()

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with suppress(OSError):
                leader.send(Failure(describe_failure(rank, error)))

    with reporting():
        rank, options = leader.recv()
        runner = start_runtime(options, None, None, partial(_load, leader, rank)).runner
        serve = reporting()(blocks.serve)
        threading.Thread(target=serve, args=[side, runner.block_io], daemon=True).start()
        while True:
            advance_or_raise(runner, leader.recv())
            blocks.note_advance()


def advance_or_raise(runner: Runner, step: Step | None) -> StepOutput | None:
    """At once: after half a step, this rank's next collective would meet another's last."""
    output = runner.advance(step)
    if isinstance(output, Exception):
        raise output
    if error := runner.launch_error:
        raise error
    return output


def describe_kernels(backend: Backend) -> str:
    """Ranks that differ in this would pad their steps, route and sample differently."""
    return f"{backend.name} ({backend.instruction_set}) {getattr(backend, 'paths', '')}".strip()


def describe_failure(rank: int, error: Exception) -> str:
    """Without the text of a foreign error, which could hold a request's data."""
    if isinstance(error, StartupError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"rank {rank} failed with {type(error).__name__} in {place.name}"


def sharded(local: Backend, group: RankGroup) -> Backend:
    local.unanimous = group.unanimous
    return cast(Backend, ShardedBackend(local, group))


def _load(leader: Connection, rank: int, options: EngineOptions, local: Backend) -> Model:
    leader.send(describe_kernels(local))
    meeting_place: Path = leader.recv()  # once the weights have been downloaded
    group = RankGroup(Shard(rank, options.tensor_parallel_size), local, meeting_place)
    model = load_model(options, sharded(local, group))
    group.unanimous(True)  # rank 0 waits here, and only for so long
    return model
