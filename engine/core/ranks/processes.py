"""The processes of the ranks after the first. They all end as soon as one does, or hangs."""

import itertools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

_POLL = 0.1  # seconds
_LAST_WORDS = 0.5  # seconds from a collective's failure until the rank that caused it is known


class Failure(NamedTuple):
    """A rank's last message."""

    cause: str


class RankProcesses:
    def __init__(self, count: int, step_timeout: float) -> None:
        self.fault: str | None = None
        self.on_fault: Callable[[], None] = lambda: None
        self.connections: list[Connection] = []  # for steps
        self.side: list[Connection] = []  # for cache blocks, which must not hold a step up
        self.side_lock = threading.Lock()
        self._children: list[subprocess.Popen[bytes]] = []
        self._step_timeout = step_timeout
        # Each work's polls and its limit in seconds. Not a clock: the machine may be paused.
        self._timed: dict[str, tuple[Iterator[int], float]] = {}
        self._greetings: list[Future[str]] = [Future() for _ in range(count)]
        self._stopping = threading.RLock()
        self._stopped = threading.Event()
        started: Future[None] = Future()
        threading.Thread(
            target=self._run, args=[started], name="headrace-ranks", daemon=True
        ).start()
        started.result()

    @property
    def process_ids(self) -> tuple[int, ...]:
        return tuple(child.pid for child in self._children)

    def greetings(self) -> list[str]:
        """Waits for each rank's first message. Raises `ConnectionError` if one has ended."""
        return [greeting.result() for greeting in self._greetings]

    @contextmanager
    def timing(self, work: str, grace: float = 0) -> Iterator[None]:
        """Ends the ranks if it outlasts `step_timeout` and `grace`, which frees whoever waits."""
        self._timed[work] = itertools.count(), self._step_timeout + grace
        try:
            yield
        finally:
            del self._timed[work]

    def stop(self, cause: str) -> None:
        """Returns once every process is gone. The first cause stands."""
        with self._stopping:
            if self.fault:
                return
            self.fault = cause
            for child in self._children:
                child.kill()
            self.on_fault()
            for child in self._children:
                child.wait()
            self._stopped.set()

    def blame(self, own_cause: str) -> str:
        """After an error on rank 0, which may be no more than the sign of another rank's end."""
        self._stopped.wait(_LAST_WORDS)
        self.stop(own_cause)
        return self.fault or own_cause

    def _run(self, started: Future[None]) -> None:
        """The kernel kills the children when the thread that started them ends, so it is this."""
        try:
            for _ in self._greetings:
                self._spawn()
        except OSError as error:
            self.stop(f"a rank's process could not be started: {error}")
        started.set_result(None)
        while not self.fault:
            self._watch()
        for greeting in self._greetings:
            if not greeting.done():
                greeting.set_exception(ConnectionError(self.fault))

    def _spawn(self) -> None:
        pairs = [socket.socketpair() for _ in range(2)]
        try:
            self._children.append(self._start_child([theirs for _, theirs in pairs]))
        finally:
            for (ours, theirs), ends in zip(pairs, (self.connections, self.side), strict=True):
                theirs.close()
                ends.append(Connection(ours.detach()))

    def _start_child(self, sockets: list[socket.socket]) -> subprocess.Popen[bytes]:
        numbers = [each.fileno() for each in sockets]
        return subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.child",
                *map(str, [os.getpid(), *numbers]),
            ],
            stdin=subprocess.DEVNULL,
            pass_fds=numbers,
            process_group=0,  # out of reach of Ctrl-C, after which rank 0 may still need it
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def _watch(self) -> None:
        ready = wait(self.connections, _POLL)
        for index, connection in enumerate(self.connections):
            if connection in ready:
                self._receive(index)
        for work, (polls, limit) in self._timed.copy().items():
            if next(polls) * _POLL > limit:
                self.stop(f"{work} has been running for more than {limit:g} s")

    def _receive(self, index: int) -> None:
        try:
            message = self.connections[index].recv()
        except (EOFError, OSError):
            message = Failure(f"rank {index + 1} {_exit_cause(self._children[index])}")
        if isinstance(message, Failure):
            self.stop(message.cause)
        else:
            self._greetings[index].set_result(message)


def _exit_cause(child: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        code = child.wait(_LAST_WORDS / 2)
        return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
    return "has ended"
