"""The core in a child process, so that this one's work never delays a step."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from headrace.engine.core.messages import Command, Notice, Reply, Update
from headrace.engine.errors import GenerationError, StartupError
from headrace.engine.info import Stats
from headrace.engine.options import EngineOptions
from headrace.engine.transport import channel
from headrace.engine.transport.client import EngineClient

_GRACE = 3.0  # seconds of silence beyond the step timeout


class Launch(NamedTuple):
    """Tells the child what to run. Its functions must be importable, since they are pickled."""

    options: EngineOptions
    prepare: Callable[[], None] | None = None  # runs first, to set up logging
    load_model: Callable[[EngineOptions], Any] | None = None  # in place of the loader

    def model(self) -> Any:
        return self.load_model(self.options) if self.load_model else None


class Child(Protocol):
    pid: int

    def kill(self) -> None: ...

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns its exit status, or None if it is still running."""


class NewInterpreter:
    """Is a `Child`."""

    def __init__(self, peer: socket.socket) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child", str(peer.fileno())],
            stdin=subprocess.PIPE,  # its end tells the child that this process is gone
            pass_fds=[peer.fileno()],
            env=os.environ | same_imports(),
        )
        self.pid = self._process.pid

    def kill(self) -> None:
        self._process.kill()

    def wait(self, timeout: float | None = None) -> int | None:
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        with self._process as ended:  # which closes the pipe
            return ended.returncode


def same_imports() -> dict[str, str]:
    """The variable with which another interpreter finds the modules that this one does."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class ProcessClient(EngineClient):
    """Runs the core in a child process. It is usable after `wait_until_loaded` and `connect`."""

    def __init__(
        self, launch: Launch, start: Callable[[socket.socket], Child] = NewInterpreter
    ) -> None:
        self._timeout = launch.options.step_timeout
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = start(theirs)
        self.process_ids = (self._child.pid,)
        self._socket.sendall(channel.encode(launch))
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._on_update: Callable[[Update], None] = lambda update: None
        self._on_stop_signal: Callable[[], None] | None = None
        self._channel: channel.Channel | None = None
        self._stop_cause: str | None = None
        self._silence = 0.0  # counted in heartbeats, so that a paused machine is not taken for it

    def wait_until_loaded(self) -> Self:
        """Blocks until the child has loaded the model, or raises the child's `StartupError`."""
        from headrace.engine.checkpoints.tokenizer import Tokenizer  # while the child loads

        self.tokenizer = Tokenizer(self._receive())  # while the child sets up its cache
        self.description, self._status = self._receive()
        return self

    def subscribe(self, on_update: Callable[[Update], None]) -> None:
        self._on_update = on_update

    async def connect(self, on_stop_signal: Callable[[], None] | None = None) -> None:
        self._on_stop_signal = on_stop_signal
        self._channel = channel.Channel(self._on_message, self._on_lost)
        await self._channel.open(self._socket)
        self._count_silence()

    async def call(self, command: Command[Reply]) -> Reply:
        if fault := self._stop_cause or self._stall_cause():
            raise GenerationError(f"the engine has stopped: {fault}")
        number = next(self._numbers)
        self._send(channel.Call(number, command))
        answer = self._calls[number] = asyncio.get_running_loop().create_future()
        try:
            reply: Reply = await answer
        except asyncio.CancelledError:
            self._send(channel.Cancel(number))
            raise
        finally:
            del self._calls[number]
        return reply

    def notify(self, notice: Notice) -> None:
        self._send(notice)

    def stats(self) -> Stats:
        stats: Stats = self._status.stats
        return stats

    def fault(self) -> str | None:
        fault: str | None = self._stop_cause or self._stall_cause() or self._status.fault
        return fault

    def kill(self) -> None:
        self._child.kill()

    def shut_down(self) -> None:
        self._stop_cause = self._stop_cause or "it was closed"
        self._child.kill()
        self._child.wait()
        if self._channel is None:
            self._socket.close()

    def _receive(self) -> Any:
        try:
            message = channel.receive(self._socket)
        except (EOFError, OSError):
            raise StartupError(f"the engine did not start: {self._exit_cause()}") from None
        if isinstance(message, StartupError):
            raise message
        return message

    def _send(self, message: object) -> None:
        assert self._channel, "the client is not connected"
        if not self._stop_cause:
            self._channel.send(message)

    def _on_message(self, message: Any) -> None:
        if isinstance(message, Update):
            self._on_update(message)
        elif isinstance(message, channel.Status):
            self._status, self._silence = message, 0.0
            if message.stop_signalled and self._on_stop_signal:
                self._on_stop_signal()
        elif (answer := self._calls.get(message.number)) and not answer.done():
            if message.error:
                answer.set_exception(message.error)
            else:
                answer.set_result(message.reply)

    def _on_lost(self) -> None:
        self._stop_cause = self._stop_cause or self._exit_cause()
        self._fail_all(self._stop_cause)

    def _fail_all(self, fault: str) -> None:
        message = f"the engine has stopped: {fault}"
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(GenerationError(message))
        self._on_update(Update(fatal=GenerationError(message)))

    def _exit_cause(self) -> str:
        if (code := self._child.wait(0.5)) is None:
            return "its process closed the connection"
        if code < 0:
            return f"its process was ended by signal {-code}"
        return f"its process exited with status {code}"

    def _stall_cause(self) -> str | None:
        if self._silence > self._timeout + _GRACE:
            return f"its event loop has been blocked for more than {self._timeout:g} s"
        return None

    def _count_silence(self) -> None:
        self._silence += channel.HEARTBEAT
        if stall := self._stall_cause():
            self._fail_all(stall)
        if not self._stop_cause:
            asyncio.get_running_loop().call_later(channel.HEARTBEAT, self._count_silence)
