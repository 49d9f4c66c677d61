"""Rank 0, in the engine's own process: it starts the others, and sends them what it runs."""

import pickle
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cpu.threads import default_threads
from headrace.engine.backends.parallel.group import RankGroup
from headrace.engine.backends.shard import Shard
from headrace.engine.core.ranks.blocks import GatheredBlocks
from headrace.engine.core.ranks.follower import (
    advance_or_raise,
    describe_failure,
    describe_kernels,
    sharded,
)
from headrace.engine.core.ranks.processes import RankProcesses
from headrace.engine.core.startup import Runtime, start_runtime
from headrace.engine.errors import GenerationError, StartupError
from headrace.engine.info import EngineDescription
from headrace.engine.models.base import Model
from headrace.engine.models.loader import load_model, vet_model
from headrace.engine.options import EngineOptions
from headrace.engine.worker.block_io import BlockIO
from headrace.engine.worker.runner import Runner
from headrace.engine.worker.step import Step, StepOutput

_CLOSED = "it was closed"
_STARTING_GRACE = 120  # seconds, so that a short `step_timeout` fails no start
_WARM_UP_GRACE = 900  # a first start compiles every kernel then


def start_ranks(
    options: EngineOptions, model: Model | None, on_loaded: Callable[[Path], None] | None
) -> Runtime:
    """`start_runtime` on every rank. Each takes the same trial steps, so none has to be sent."""
    if model is not None:
        raise StartupError("tensor parallelism loads the model itself: give its name or folder")
    if sys.platform != "linux":
        raise StartupError("tensor parallelism needs Linux")
    size, starting = options.tensor_parallel_size, _Starting()
    own = replace(options, threads=max(1, (options.threads or default_threads()) // size))
    try:
        with starting.warming_up:
            runtime = start_runtime(own, None, on_loaded, starting.load)
    except Exception as error:
        if starting.ranks is None:
            raise
        raise StartupError(starting.ranks.blame(describe_failure(0, error))) from error
    assert starting.ranks
    return replace(
        runtime,
        description=_of_all_ranks(runtime.description, starting.ranks.process_ids),
        runner=cast(Runner, LeadingRunner(runtime.runner, starting.ranks)),
    )


def _of_all_ranks(own: EngineDescription, others: tuple[int, ...]) -> EngineDescription:
    size, limits = 1 + len(others), own.limits
    limits = replace(
        limits, cache_bytes=size * limits.cache_bytes, state_bytes=size * limits.state_bytes
    )
    return replace(own, backend=replace(own.backend, ranks=size), limits=limits, rank_pids=others)


class LeadingRunner:
    """Stands in for rank 0's `Runner`. A step that fails on any rank ends them all."""

    def __init__(self, runner: Runner, ranks: RankProcesses) -> None:
        self._runner = runner
        self._ranks = ranks
        self._advances = 0
        weakref.finalize(self, ranks.stop, _CLOSED)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def advance(self, step: Step | None) -> StepOutput | Exception | None:
        ranks, output, cause = self._ranks, None, None
        if not ranks.fault:
            try:
                with ranks.timing("a step"):
                    _send(ranks, step)
                    output = advance_or_raise(self._runner, step)
                self._advances += 1
            except Exception as error:
                ranks.blame(describe_failure(0, error))
                cause = error
        if not ranks.fault:  # an aborted NCCL collective raises nothing, and leaves garbage
            return output
        failure = GenerationError(f"the engine has stopped: {ranks.fault}")
        failure.__cause__ = cause
        return failure

    def block_io(self) -> BlockIO:
        return GatheredBlocks(self._runner.block_io(), self._ranks, lambda: self._advances)

    def fault(self) -> str | None:
        return self._ranks.fault

    def close(self) -> None:
        self._ranks.stop(_CLOSED)


class _Starting:
    def __init__(self) -> None:
        self.ranks: RankProcesses | None = None
        self.warming_up = ExitStack()  # times all that follows the loading

    def load(self, options: EngineOptions, local: Backend) -> Model:
        size = options.tensor_parallel_size
        devices = _devices(local.device, size)
        checkpoint, _ = vet_model(options, local)
        ranks = self.ranks = RankProcesses(size - 1, options.step_timeout)
        for rank, connection in enumerate(ranks.connections, 1):
            connection.send((rank, replace(options, device=devices[rank])))
        _ = checkpoint.tensors  # downloaded once, while the others start
        own = describe_kernels(local)
        with ranks.timing("the wait for the other ranks to start", _STARTING_GRACE):
            greetings = ranks.greetings()
        for rank, theirs in enumerate(greetings, 1):
            if theirs != own:
                raise StartupError(f"ranks must be alike, but 0 runs {own} and {rank} {theirs}")
        with tempfile.TemporaryDirectory(prefix="headrace-ranks-") as folder:
            _send(ranks, Path(folder))
            group = RankGroup(Shard(0, size), local, Path(folder))
        ranks.on_fault = group.abort
        began = time.monotonic()
        model = load_model(options, sharded(local, group))
        grace = _STARTING_GRACE + int(time.monotonic() - began)
        with ranks.timing("the wait for the other ranks to load", grace):
            group.unanimous(True)
        self.warming_up.enter_context(ranks.timing("the ranks' warm-up", _WARM_UP_GRACE))
        return model


def _devices(first: torch.device, size: int) -> list[str]:
    if first.type == "cpu":
        return ["cpu"] * size
    if first.index + size > (present := torch.cuda.device_count()):
        raise StartupError(
            f"tensor_parallel_size {size} needs {size} GPUs from {first} on, "
            f"and torch sees {present} in all"
        )
    return [f"cuda:{first.index + rank}" for rank in range(size)]


def _send(ranks: RankProcesses, message: object) -> None:
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    for connection in ranks.connections:
        connection.send_bytes(pickled)
