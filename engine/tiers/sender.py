"""A prefill worker's side of a transfer: it offers blocks, and serves whoever claims them."""

import asyncio
import logging
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from headrace.engine.cache.events import BlockKey
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.errors import StartupError
from headrace.engine.inputs import Prompt
from headrace.engine.options import EngineOptions
from headrace.engine.tiers.blocks import Meter
from headrace.engine.tiers.device import DeviceCache
from headrace.engine.tiers.tickets import Ticket
from headrace.engine.tiers.wire import BLOCK, REQUEST, MessageAuthenticator

logger = logging.getLogger("headrace")

_PEER_TIMEOUT = 5.0  # seconds
_MOST_CONNECTIONS = 256  # each has a thread


@dataclass(frozen=True)
class _Offer:
    authenticator: MessageAuthenticator
    tenant: str
    digests: frozenset[bytes]
    expires_at: float  # by `time.monotonic`
    release: Callable[[], object]  # from any thread


class Sender:
    """Offers and sends blocks. An offer holds them until a request needs the room."""

    def __init__(
        self, options: EngineOptions, cache: KVCacheManager, device: DeviceCache, fingerprint: bytes
    ) -> None:
        self.meter = Meter("transfer", 0.0)
        self._options = options
        self._secret = options.kv_transfer_secret or ""
        self._cache = cache
        self._device = device
        self._fingerprint = fingerprint.hex()
        self._offers: dict[bytes, _Offer] = {}  # by access token
        self._counting = threading.Lock()
        host, port = options.kv_transfer_host, options.kv_transfer_port
        try:
            self._listener = _Listener(host, port, self._serve)
        except OSError as error:
            where = f"{host}:{port} for KV transfer"
            raise StartupError(f"cannot listen on {where}: {error.strerror}") from error
        self.port: int = self._listener.socket.getsockname()[1]
        listen = partial(self._listener.serve_forever, poll_interval=0.1)
        threading.Thread(target=listen, name="headrace-transfer", daemon=True).start()

    def offer(self, tenant: str, prompt: Prompt, adapter: bytes) -> str:
        """Returns a ticket for a prompt's cached blocks, or an empty string if there are none."""
        cache, ttl, loop = self._cache, self._options.kv_transfer_ttl, asyncio.get_running_loop()
        context = cache.new_context(tenant, prompt.images, adapter=adapter)
        context.append_prompt(prompt.token_ids)
        if not (prefix := cache.prefixes.find(context)).blocks:
            return ""
        cache.hold_idle(context, prefix)
        ticket = Ticket(
            self._options.kv_transfer_host,
            self.port,
            secrets.token_hex(16),
            self._fingerprint,
            prefix.blocks,
            time.time() + ttl,
        )
        authenticator = MessageAuthenticator(self._secret, ticket.id)
        self._offers[authenticator.access_token] = _Offer(
            authenticator,
            tenant,
            frozenset(context.prefix_digests()[: prefix.blocks]),
            time.monotonic() + ttl,
            partial(loop.call_soon_threadsafe, cache.release, context),
        )
        loop.call_later(ttl, lambda: self._offers.pop(authenticator.access_token).release())
        return ticket.sign(self._secret)

    def close(self) -> None:
        self._listener.shutdown()
        self._listener.server_close()

    def _serve(self, peer: socket.socket) -> None:
        """Answers one connection, on a thread of its own. A bad request is dropped in silence."""
        peer.settimeout(_PEER_TIMEOUT)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with peer.makefile("rb") as stream:
            if len(request := stream.read(REQUEST.size)) < REQUEST.size:
                return
            token, count = REQUEST.unpack(request)
            offer = self._offers.get(token)
            if offer is None or time.monotonic() > offer.expires_at:
                return
            try:
                most = len(offer.digests) * self._device.groups + self._device.io.state_pieces
                size = min(count, most) * BLOCK.size
                if len(wanted := stream.read(size)) == size:
                    self._send(peer, offer, wanted)
            finally:
                with suppress(RuntimeError):  # the event loop has closed
                    offer.release()

    def _send(self, peer: socket.socket, offer: _Offer, wanted: bytes) -> None:
        row = self._device.new_row()
        for digest, group in BLOCK.iter_unpack(wanted):
            key = BlockKey(offer.tenant, digest, group)
            if digest not in offer.digests or not self._device.export(key, row):
                return
            peer.sendall(offer.authenticator.checksum(key, row))
            peer.sendall(row.data)
            with self._counting:
                self.meter.saved += 1


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MOST_CONNECTIONS

    def __init__(self, host: str, port: int, serve: Callable[[socket.socket], None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._serve = serve
        self._connections = threading.Semaphore(_MOST_CONNECTIONS)
        super().__init__((host, port), socketserver.BaseRequestHandler)

    def verify_request(self, request: object, client_address: object) -> bool:
        return self._connections.acquire(blocking=False)

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        try:
            with suppress(OSError):
                self._serve(request)
        finally:
            self._connections.release()

    def handle_error(self, request: object, client_address: object) -> None:
        logger.exception("blocks could not be sent")
