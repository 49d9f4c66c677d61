"""Engines' processes that are forked from one which has imported torch and transformers.

So several models share the memory of those libraries, and a load does not wait for their import.
Each still has a process of its own: its crash harms no other, and its end frees all that it held.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver, reduction, resource_tracker
from multiprocessing.connection import Connection
from typing import Any

import psutil

from headrace.engine.errors import StartupError
from headrace.engine.info import MemoryPlan
from headrace.engine.options import EngineOptions
from headrace.engine.scheduling.turns import Seat
from headrace.engine.transport import child
from headrace.engine.transport.process import same_imports

# macOS' system libraries are not safe after a fork.
_CONTEXT: Any = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "forkserver")


def start_importing() -> None:
    """Starts the process to fork from, and returns at once."""
    os.environ.update(same_imports(), PYTHONSAFEPATH="1")
    if _CONTEXT.get_start_method() == "forkserver":
        _CONTEXT.set_forkserver_preload([f"{__package__}.preloaded"])
        resource_tracker.ensure_running()  # first, since it unblocks Ctrl-C
        with child.ctrl_c_blocked():
            forkserver.ensure_running()


class Fork:
    """Is a `Child` that runs an engine."""

    def __init__(self, seat: Seat, peer: socket.socket) -> None:
        self._process = _start(child.run_engine, peer, _inherited(seat))
        self._waiting = threading.Lock()  # its exit status can be read only once
        self.pid: int = self._process.pid
        # multiprocessing takes a child for dead once the process that forked it is.
        self._handle = psutil.Process(self.pid)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._handle.kill()

    def wait(self, timeout: float | None = None) -> int | None:
        with self._waiting:
            self._process.join(timeout)
            status: int | None = self._process.exitcode
            return status


def plan_memory(
    models: Mapping[str, EngineOptions], on_demand: Collection[str], host_bytes: int | None
) -> MemoryPlan:
    """Divides the memory and downloads the models, in another process, since it needs torch."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    with ours:
        with theirs:
            process = _start(_send_plan, theirs, models, on_demand, host_bytes)
        try:
            result: MemoryPlan | StartupError = ours.recv()
        except EOFError:
            raise StartupError("the process that reads the models' files has died") from None
        finally:
            process.terminate()  # it takes no Ctrl-C, and may be downloading
            process.join()
    if isinstance(result, StartupError):
        raise result
    return result


@contextmanager
def seats_at(devices: Mapping[str, str]) -> Iterator[dict[str, Seat]]:
    """From each model's device to its seat there, by the model's name."""
    seats = {}
    with ExitStack() as stack:
        for device in set(devices.values()):
            names = [name for name, own in devices.items() if own == device]
            board = stack.enter_context(tempfile.TemporaryFile()).fileno()
            pipes = [os.pipe() for _ in names]
            for end in (end for pipe in pipes for end in pipe):
                os.set_blocking(end, False)
                stack.callback(os.close, end)
            for number, name in enumerate(names):
                seats[name] = Seat(number, board, pipes[number][0], [pipe[1] for pipe in pipes])
        yield seats


class _Inherited(int):
    """A file descriptor, which a new process gets a copy of."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(int(self)),)


def _detach(copy: Any) -> int:
    return int(copy.detach())


def _inherited(seat: Seat) -> Seat:
    board, bell, *bells = map(_Inherited, (seat.board, seat.bell, *seat.bells))
    return Seat(seat.number, board, bell, bells)


def _start(function: Callable[..., None], *arguments: object) -> Any:
    process = _CONTEXT.Process(target=_run, args=(function, *arguments))
    process.start()
    return process


def _run(function: Callable[..., None], *arguments: object) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    child.follow_parent(parent.join)
    function(*arguments)


def _send_plan(pipe: Connection, *arguments: Any) -> None:
    from headrace.engine.core import forecast

    try:
        pipe.send(forecast.plan_memory(*arguments, download=True))
    except StartupError as error:
        pipe.send(error)
