"""Blocks in host memory."""

import mmap
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np

from headrace.engine.cache.events import BlockKey
from headrace.engine.tiers.blocks import Fill, Meter
from headrace.engine.worker.block_io import Bytes

_BYTES_PER_SECOND = 4e9
_SECONDS_PER_COPY = 10e-6


class HostStore:
    """Implements `BlockStore` with the rows of one array."""

    def __init__(self, limit: int, block_bytes: int) -> None:
        self.capacity = limit // block_bytes
        self.meter = Meter("host", _SECONDS_PER_COPY + block_bytes / _BYTES_PER_SECOND)
        self._rows = np.empty((self.capacity, block_bytes), np.uint8)
        # Touching a page for the first time costs ten copies, so it is done before any step.
        self._rows.ravel()[:: mmap.PAGESIZE] = 0
        self._free = list(reversed(range(self.capacity)))
        self._indices: OrderedDict[BlockKey, int] = OrderedDict()  # least recently used first
        self._reading = threading.Lock()  # no row is given up while it is being read

    @property
    def used_bytes(self) -> int:
        return len(self._indices) * len(self._rows[0])

    def has(self, key: BlockKey) -> bool:
        return key in self._indices

    def read(self, keys: Sequence[BlockKey], row: Bytes) -> Iterator[BlockKey]:
        for key in keys:
            with self._reading:
                if (index := self._indices.get(key)) is None:
                    return
                row[:] = self._rows[index]
            yield key

    def write(self, key: BlockKey, fill: Fill) -> bool:
        if not self._free:
            with self._reading:
                self._free.append(self._indices.popitem(last=False)[1])
        if not fill(self._rows[self._free[-1]]):
            return False
        self._indices[key] = self._free.pop()
        return True

    def touch(self, key: BlockKey) -> None:
        if key in self._indices:
            self._indices.move_to_end(key)

    def clear(self, tenant: str) -> None:
        with self._reading:
            keys = [key for key in self._indices if key.tenant == tenant]
            self._free += map(self._indices.pop, keys)

    def close(self) -> None:
        pass
