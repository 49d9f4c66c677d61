"""Captures a step as CUDA graphs: one, or several with turns of the host between them."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from headrace.engine.backends.cuda.paths import describe

Step = Callable[[], Tensor]
Turn = Callable[[], object]

_pause: ContextVar[Callable[[Turn], None] | None] = ContextVar("pause", default=None)


class CaptureError(Exception):
    """The step runs, but not as a graph. Nothing has run since, so no other rank is waiting."""


def on_host(turn: Turn) -> None:
    """Calls `turn` now, or during a capture at this point of each replay."""
    if pause := _pause.get():
        pause(turn)
    else:
        turn()


class Recorder(ABC):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, step: Step) -> Step:
        """A run beforehand compiles kernels, and its errors are the step's own."""
        with self._on_own_stream():
            step()
            try:
                turns, result = self._capture(step)
            except Exception as error:
                raise CaptureError(describe(error)) from error
        return partial(_replay, turns, result)

    def _capture(self, step: Step) -> tuple[list[Turn], Tensor]:
        with ExitStack() as open_graph:
            turns = [open_graph.enter_context(self._graph())]

            def pause(turn: Turn) -> None:
                open_graph.close()
                turns.extend([turn, open_graph.enter_context(self._graph())])

            token = _pause.set(pause)
            try:
                return turns, step()
            finally:
                _pause.reset(token)

    @abstractmethod
    def _on_own_stream(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _graph(self) -> AbstractContextManager[Turn]:
        """Captures what is launched within it, and gives the function that replays that."""


class _CudaRecorder(Recorder):
    """Its graphs share one pool of memory, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        gc.collect()  # an old graph, collected in the middle of a capture, would spoil it

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """cuBLAS needs a workspace for this stream, and a failed capture does not restore it."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    @contextmanager
    def _graph(self) -> Iterator[Turn]:
        graph = torch.cuda.CUDAGraph()
        # It begins by waiting for the whole device, so the run beforehand is over by then.
        with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            yield graph.replay


RECORDERS: dict[str, type[Recorder]] = {"cuda": _CudaRecorder}  # by the type of device


def recorder(device: torch.device) -> Callable[[Step], Step]:
    """On a device without graphs, a replay is another run from the same buffers."""
    return RECORDERS[device.type](device) if device.type in RECORDERS else lambda step: step


def on_every_rank(
    record: Callable[[Step], Step], unanimous: Callable[[bool], bool]
) -> Callable[[Step], Step]:
    """Fails on all ranks if on any: a replay is padded, and its collectives need others as long.

    Any other error must end the ranks, since the rest may be waiting in a collective.
    """

    def record_and_vote(step: Step) -> Step:
        try:
            replay = record(step)
        except CaptureError:
            unanimous(False)
            raise
        if not unanimous(True):
            raise CaptureError("another rank could not record a graph")
        return replay

    return record_and_vote


def _replay(turns: list[Turn], result: Tensor) -> Tensor:
    with torch.cuda.device_of(result):
        for turn in turns:
            turn()
    return result
