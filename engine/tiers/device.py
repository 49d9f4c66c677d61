"""The device's cache as the tiers see it: blocks of one size, each under a key.

A saved recurrent state is many blocks large. Its pieces go by the digest of the block at whose end
it stands, and by group numbers that follow the cache's own. So no tier knows of states.
"""

import numpy as np

from headrace.engine.cache.events import BlockKey
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.cache.states import STATE_GROUP
from headrace.engine.worker.block_io import BlockIO, Bytes


class DeviceCache:
    """Finds the device's blocks by key, and copies them out. Any thread may use it."""

    def __init__(
        self, cache: KVCacheManager, io: BlockIO, layout: CacheLayout, hidden_bytes: int, ranks: int
    ) -> None:
        """A row has a part from each rank: the hidden states, and then layer after layer."""
        self.io = io
        self.groups = len(layout.windows)
        self._pool = cache.pool
        self._states = cache.states.pool if cache.states else None
        self._hidden_bytes = hidden_bytes
        self._ranks = ranks
        block_size = (io.block_bytes // ranks - hidden_bytes) // layout.token_bytes
        # In a part, for each group: its layers may not fill a block.
        filled = map(layout.filled_bytes, range(self.groups))
        self._padding_starts = [hidden_bytes + block_size * size for size in filled]

    def new_row(self) -> Bytes:
        return np.empty(self.io.block_bytes, np.uint8)

    def block_keys(self, tenant: str, digest: bytes) -> list[BlockKey]:
        return [BlockKey(tenant, digest, group) for group in range(self.groups)]

    def state_keys(self, tenant: str, digest: bytes) -> list[BlockKey]:
        return [BlockKey(tenant, digest, self.groups + n) for n in range(self.io.state_pieces)]

    def is_state(self, key: BlockKey) -> bool:
        return key.group >= self.groups

    def piece_in(self, slot: int, key: BlockKey) -> int:
        """Returns the `BlockIO`'s number for this piece of the state in `slot`."""
        return self._pool.total + slot * self.io.state_pieces + key.group - self.groups

    def has(self, key: BlockKey) -> bool:
        return self._find(key) is not None

    def export(self, key: BlockKey, row: Bytes) -> bool:
        """Copies a block into `row`, and says whether it stayed cached until the copy ended.

        It does not hold the block, so a slow disk or peer can never keep one from a request. A pool
        forgets a key before anyone may write there, which tells a good copy from a torn one.
        """
        if (before := self._find(key)) is None:
            return False
        self.io.export_block(before[0], row)
        # What its group never writes is still an earlier holder's, perhaps of another key.
        parts = row.reshape(self._ranks, -1)
        if 0 < key.group < self.groups:
            parts[:, : self._hidden_bytes] = 0
        if key.group < self.groups:
            parts[:, self._padding_starts[key.group] :] = 0
        after = self._find(key)
        return after is not None and after[1] is before[1]

    def _find(self, key: BlockKey) -> tuple[int, BlockKey] | None:
        """Returns a block's number, and the very key object that it was published with."""
        if not self.is_state(key):
            block = self._pool.find(*key)
            if block is not None and (published := self._pool.key_of(block)) and published == key:
                return block, published
        elif self._states and key.group < self.groups + self.io.state_pieces:
            slot = self._states.find(whole := key._replace(group=STATE_GROUP))
            if slot is not None and (published := self._states.key_of(slot)) and published == whole:
                return self.piece_in(slot, key), published
        return None
