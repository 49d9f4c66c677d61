"""Serves an `EngineCore` to the parent process."""

import asyncio
import gc
import logging
import os
import signal
import socket
from functools import partial
from typing import Any

import uvloop

from headrace.engine.backends.memory import release_free_memory
from headrace.engine.core.engine_core import EngineCore
from headrace.engine.core.output_processor import as_generation_error
from headrace.engine.errors import HeadraceError, StartupError
from headrace.engine.scheduling.turns import Seat, Turns
from headrace.engine.transport import channel
from headrace.engine.transport.process import Launch

logger = logging.getLogger("headrace")


def serve(peer: socket.socket, launch: Launch, seat: Seat | None = None) -> None:
    try:
        core = EngineCore(
            launch.options,
            launch.model(),
            on_loaded=lambda folder: peer.sendall(channel.encode(folder)),
            turns=Turns(seat) if seat else None,
        )
    except StartupError as error:
        peer.sendall(channel.encode(error))
        return
    release_free_memory()
    gc.freeze()  # else each full collection would walk all of torch, and stall every stream
    gc.enable()
    uvloop.run(_CoreServer(core).run(peer))


class _CoreServer:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._calls: dict[int, asyncio.Task[Any]] = {}
        self._stop_signalled = False

    async def run(self, peer: socket.socket) -> None:
        # A service manager signals every process. The parent decides what follows.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._on_stop_signal)
        peer.sendall(channel.encode((self._core.description, self._status())))
        self._channel = channel.Channel(self._on_message, partial(os._exit, 0), self._status)
        self._core.outputs.on_update = self._channel.send
        await self._channel.open(peer)
        while True:
            await asyncio.sleep(channel.HEARTBEAT)
            self._core.outputs.flush()

    def _status(self) -> channel.Status:
        return channel.Status(self._core.stats(), self._core.loop.fault(), self._stop_signalled)

    def _on_stop_signal(self) -> None:
        self._stop_signalled = True

    def _on_message(self, message: Any) -> None:
        if isinstance(message, channel.Call):
            task = self._calls[message.number] = asyncio.create_task(self._answer(*message))
            task.add_done_callback(lambda _: self._calls.pop(message.number))
        elif isinstance(message, channel.Cancel):
            if running := self._calls.get(message.number):
                running.cancel()
        else:
            # After the first turn of the calls that came before it.
            asyncio.get_running_loop().call_soon(self._core.notify, message)

    async def _answer(self, number: int, command: Any) -> None:
        try:
            answer = channel.Answer(number, await self._core.execute(command))
        except Exception as error:
            if not isinstance(error, HeadraceError):
                logger.error("%s failed with %s", type(command).__name__, type(error).__name__)
            answer = channel.Answer(number, None, as_generation_error(error))
        self._channel.send(answer)
