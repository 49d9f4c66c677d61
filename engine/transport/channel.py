"""Pickled messages over a socket pair, which only a process and its own child can reach."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.engine.core.messages import Command
from headrace.engine.info import Stats

HEARTBEAT = 0.25  # seconds between an idle engine's statuses
_HEADER = 8  # bytes, which hold the length


class Call(NamedTuple):
    number: int
    command: Command[Any]


class Cancel(NamedTuple):
    number: int


class Answer(NamedTuple):
    number: int
    reply: Any
    error: Exception | None = None


class Status(NamedTuple):
    stats: Stats
    fault: str | None
    stop_signalled: bool = False


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_HEADER) + body


def receive(peer: socket.socket) -> Any:
    """Blocks for one message, at the start, before there is a `Channel`. It may raise EOFError."""

    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := peer.recv(size - len(data))):
                raise EOFError
            data += part
        return data

    return pickle.loads(read(int.from_bytes(read(_HEADER))))


class Channel(asyncio.Protocol):
    """Sends and receives messages without waiting. One turn of the event loop is one write."""

    def __init__(
        self,
        on_message: Callable[[Any], None],
        on_lost: Callable[[], None],
        make_preamble: Callable[[], object] | None = None,
    ) -> None:
        """`make_preamble` returns a message to send at the start of each write."""
        self._on_message = on_message
        self._on_lost = on_lost
        self._make_preamble = make_preamble
        self._loop = asyncio.get_running_loop()
        self._inbox = bytearray()
        self._outbox: list[bytes] = []

    async def open(self, peer: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=peer)

    def send(self, message: object) -> None:
        encoded = encode(message)
        if not self._outbox:
            self._loop.call_soon(self._write)
        self._outbox.append(encoded)

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost()

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        while len(inbox) >= (end := _HEADER + int.from_bytes(inbox[:_HEADER])):
            message = pickle.loads(inbox[_HEADER:end])
            del inbox[:end]
            self._on_message(message)

    def _write(self) -> None:
        outbox, self._outbox = self._outbox, []
        if self._make_preamble:
            outbox.insert(0, encode(self._make_preamble()))
        if not self._transport.is_closing():
            self._transport.write(b"".join(outbox))
