"""One transfer, over one TCP connection.

The decode worker sends a `REQUEST`, and then a `BLOCK` for each that it wants. The prefill worker
answers each with a checksum and the block's bytes, and hangs up at the first that it lacks.
"""

import struct

from headrace.engine.cache.events import BlockKey
from headrace.engine.tiers.blocks import checksum
from headrace.engine.tiers.tickets import keyed_hash
from headrace.engine.worker.block_io import Bytes

REQUEST = struct.Struct("!32sI")  # the access token, and how many blocks
BLOCK = struct.Struct("!16sI")  # its digest and its group


class MessageAuthenticator:
    """Derives a transfer's access token and checksums from its ticket and the shared secret."""

    def __init__(self, secret: str, ticket_id: str) -> None:
        self.access_token = keyed_hash(secret, "claim", ticket_id)
        self._label = keyed_hash(secret, "blocks", ticket_id)

    def checksum(self, key: BlockKey, row: Bytes) -> bytes:
        return checksum(self._label + BLOCK.pack(key.digest, key.group), row)
