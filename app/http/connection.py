"""Drops connections that hold memory and make no progress, and declines upgrades."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LARGEST_HEAD = 1 << 20  # bytes of request line and headers, which the parser holds whole


class _Http11Protocol(HttpToolsProtocol):
    """Serves a request that offers an upgrade, such as h2c, as if it had not.

    The parser skips such a request's body, so a new parser is given its head without the offer.
    """

    _plain_head = b""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                if not self._plain_head:  # CONNECT, which has its 405 coming
                    return
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn

    def on_headers_complete(self) -> None:
        parser = self.parser
        if not parser.should_upgrade() or parser.get_method() == b"CONNECT":
            super().on_headers_complete()
            return
        first = b"%b %b HTTP/%b" % (
            parser.get_method(),
            self.url,
            parser.get_http_version().encode(),
        )
        kept = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._plain_head = b"\r\n".join([first, *kept, b"", b""])

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()


class _GuardedProtocol(_Http11Protocol):
    """Below ASGI, because only here is it free per chunk, and able to discard unsent bytes."""

    client_timeout: float
    _head_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # None outside a request's head

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._write_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _LARGEST_HEAD:
                self.transport.abort()
        elif self.cycle is None or self.cycle.response_complete:
            # The rest of a refused body, or blank lines: either stops uvicorn's idle timer.
            self._await_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        _cancel(self._head_timer)
        self._head_timer, self._head_bytes = None, 0
        self._await_head()

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_timer = self._head_bytes = None
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader(None)

    def resume_writing(self) -> None:
        _cancel(self._write_timer)
        super().resume_writing()

    def _await_head(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(self.client_timeout, self.transport.abort)

    def _await_reader(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is None or unsent < unsent_before:
            self._write_timer = self.loop.call_later(
                self.client_timeout, self._await_reader, unsent
            )
        else:
            self.transport.abort()


def guarded_protocol(timeout: float) -> type[HttpToolsProtocol]:
    """A client has `timeout` seconds to send its headers, and to read on when we are waiting."""

    class Protocol(_GuardedProtocol):
        client_timeout = timeout

    return Protocol


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
