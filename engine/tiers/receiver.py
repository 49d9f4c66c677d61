"""A decode worker's side of a transfer: a request's ticket becomes one more source of blocks."""

import logging
import socket
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from contextlib import suppress
from weakref import WeakKeyDictionary

from headrace.engine.cache.context import Context
from headrace.engine.cache.events import BlockKey
from headrace.engine.scheduling.sequence import Request, Sequence
from headrace.engine.tiers.blocks import CHECKSUM_BYTES, Meter
from headrace.engine.tiers.tickets import Ticket, TicketError
from headrace.engine.tiers.wire import BLOCK, REQUEST, MessageAuthenticator
from headrace.engine.worker.block_io import Bytes

logger = logging.getLogger("headrace")

_SILENCE = 2.0  # seconds after which the prefill worker counts as gone
_BYTES_PER_SECOND = 1e9


class Peer:
    """Fetches the blocks that one ticket offers, as a `BlockSource` good for one connection."""

    def __init__(
        self, ticket: Ticket, authenticator: MessageAuthenticator, context: Context, meter: Meter
    ) -> None:
        self.meter = meter
        self.spent = False
        self._address = ticket.host, ticket.port
        self._authenticator = authenticator
        digests = context.prefix_digests()[: ticket.blocks]
        self._digests, self._last, self._groups = set(digests), digests[-1:], len(context.tables)

    def has(self, key: BlockKey) -> bool:
        """Says whether the ticket covers a block. Of recurrent states, it covers only the last."""
        return key.digest in (self._digests if key.group < self._groups else self._last)

    def read(self, keys: Listed[BlockKey], row: Bytes) -> Iterator[BlockKey]:
        self.spent = True
        try:
            with self._ask_for(keys) as peer, peer.makefile("rb") as stream:
                for key in keys:
                    stated = stream.read(CHECKSUM_BYTES)
                    if stream.readinto(row.data) < row.nbytes:
                        raise ConnectionError("the prefill worker hung up")
                    if stated != self._authenticator.checksum(key, row):
                        raise ConnectionError("a block arrived damaged")
                    yield key
        except OSError as error:
            message = "a transfer from %s:%d failed, so the prompt is computed here: %s"
            logger.warning(message, *self._address, error)

    def decline(self) -> Callable[[], None]:
        """Gives up the ticket. The function that it returns tells the sender to free the blocks."""
        self.spent = True

        def tell() -> None:
            with suppress(OSError):
                self._ask_for([]).close()

        return tell

    def _ask_for(self, keys: Listed[BlockKey]) -> socket.socket:
        request = REQUEST.pack(self._authenticator.access_token, len(keys))
        request += b"".join(BLOCK.pack(key.digest, key.group) for key in keys)
        peer = socket.create_connection(self._address, _SILENCE)
        try:
            peer.sendall(request)
        except OSError:
            peer.close()
            raise
        return peer


class Receiver:
    """Checks requests' tickets, so that it connects only to an address signed with the secret."""

    def __init__(self, secret: str, fingerprint: bytes, block_bytes: int) -> None:
        self.meter = Meter("transfer", block_bytes / _BYTES_PER_SECOND)
        self._secret = secret
        self._fingerprint = fingerprint.hex()
        self._peers: WeakKeyDictionary[Request, Peer | None] = WeakKeyDictionary()

    def peer_of(self, sequence: Sequence) -> Peer | None:
        request = sequence.request
        if not request.caller.kv_ticket:
            return None
        if request not in self._peers:
            self._peers[request] = self._open(sequence)
        peer = self._peers[request]
        return None if peer is None or peer.spent else peer

    def _open(self, sequence: Sequence) -> Peer | None:
        try:
            ticket = Ticket.verify(sequence.request.caller.kv_ticket, self._secret)
            if ticket.fingerprint != self._fingerprint:
                raise TicketError("its worker has other weights, flags or kernels")
        except TicketError as error:
            logger.warning("a ticket cannot be used, so the prompt is computed here: %s", error)
            self.meter.failures += 1
            return None
        return Peer(
            ticket, MessageAuthenticator(self._secret, ticket.id), sequence.context, self.meter
        )
