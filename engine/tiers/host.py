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
    """A `BlockStore` in one array."""

    def __init__(self, limit: int, block_bytes: int) -> None:
        self.capacity = limit // block_bytes
        self.meter = Meter("host", _SECONDS_PER_COPY + block_bytes / _BYTES_PER_SECOND)
        self._rows = np.empty((self.capacity, block_bytes), np.uint8)
        self._rows.ravel()[:: mmap.PAGESIZE] = (
            0  # a first touch costs ten copies, so not among steps
        )
        self._free = list(reversed(range(self.capacity)))
        self._places: OrderedDict[BlockKey, int] = OrderedDict()  # least recently used first
        self._reading = threading.Lock()  # no row is given up while it is being read

    @property
    def used_bytes(self) -> int:
        return len(self._places) * len(self._rows[0])

    def has(self, key: BlockKey) -> bool:
        return key in self._places

    def read(self, keys: Sequence[BlockKey], row: Bytes) -> Iterator[BlockKey]:
        for key in keys:
            with self._reading:
                if (place := self._places.get(key)) is None:
                    return
                row[:] = self._rows[place]
            yield key

    def write(self, key: BlockKey, fill: Fill) -> bool:
        if not self._free:
            with self._reading:
                self._free.append(self._places.popitem(last=False)[1])
        if not fill(self._rows[self._free[-1]]):
            return False
        self._places[key] = self._free.pop()
        return True

    def touch(self, key: BlockKey) -> None:
        if key in self._places:
            self._places.move_to_end(key)

    def clear(self, tenant: str) -> None:
        with self._reading:
            keys = [key for key in self._places if key.tenant == tenant]
            self._free += map(self._places.pop, keys)

    def close(self) -> None:
        pass
