"""Keeps a store filled with the cache's blocks, from a thread of its own."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Protocol

from headrace.engine.cache.events import BlockKey
from headrace.engine.tiers.blocks import BlockSource, Fill
from headrace.engine.tiers.device import DeviceCache
from headrace.engine.worker.block_io import Bytes

logger = logging.getLogger("headrace")

_LONGEST_BACKLOG = 4096  # jobs; past that the disk hangs, and more would only fill memory


class BlockStore(BlockSource, Protocol):
    """Keeps blocks, and evicts the least recently used. Any thread reads it, and one changes it."""

    capacity: int  # blocks

    @property
    def used_bytes(self) -> int: ...

    def write(self, key: BlockKey, fill: Fill) -> bool:
        """Stores a block that it does not have, and says whether that succeeded."""

    def touch(self, key: BlockKey) -> None:
        """Makes a block the most recently used, if it is there."""

    def clear(self, tenant: str) -> None: ...

    def close(self) -> None: ...


class Tier:
    """Copies the cache's blocks to a store in the background, and is their `BlockSource`.

    Blocks are written as soon as they are computed, so that neither an eviction nor a crash has
    anything to wait for. One that is evicted before its turn is skipped.
    """

    def __init__(self, store: BlockStore, device: DeviceCache) -> None:
        self.store = store
        self.meter = store.meter
        self._device = device
        self._backlog = threading.Semaphore(_LONGEST_BACKLOG)
        self._writer = ThreadPoolExecutor(1, f"headrace-{store.meter.name}-tier")
        self._clearing: dict[str, Future[None]] = {}  # each tenant's latest

    def has(self, key: BlockKey) -> bool:
        clearing = self._clearing.get(key.tenant)
        return (clearing is None or clearing.done()) and self.store.has(key)

    def read(self, keys: Sequence[BlockKey], row: Bytes) -> Iterator[BlockKey]:
        return self.store.read(keys, row)

    def save(self, keys: list[BlockKey]) -> None:
        self._submit(lambda: self._save(keys))

    def refresh(self, tenant: str, digests: list[bytes]) -> None:
        """Marks these blocks as just used, and writes again those that the store has lost."""

        def run() -> None:
            keys = list(islice(self._keys_of(tenant, digests), self.store.capacity))
            self._touch(keys)
            if self._save(keys):
                self._touch(keys)

        self._submit(run)

    def clear(self, tenant: str) -> None:
        """Starts to delete a tenant's blocks. Flush the pool first, to stop the queued writes."""
        self._clearing[tenant] = self._writer.submit(self.store.clear, tenant)

    def clearing(self, tenant: str) -> Future[None] | None:
        return self._clearing.get(tenant)

    def written(self) -> Future[None]:
        """Returns a future that is done once all the work queued so far is."""
        return self._writer.submit(lambda: None)

    def close(self) -> Future[None]:
        closed = self._writer.submit(self.store.close)
        self._writer.shutdown(wait=False)
        return closed

    def _keys_of(self, tenant: str, digests: list[bytes]) -> Iterator[BlockKey]:
        device = self._device
        for digest in digests:
            yield from device.block_keys(tenant, digest)
            first_piece = BlockKey(tenant, digest, device.groups)
            if device.io.state_pieces and (device.has(first_piece) or self.store.has(first_piece)):
                yield from device.state_keys(tenant, digest)

    def _save(self, keys: list[BlockKey]) -> int:
        store, saved = self.store, 0
        for key in keys:
            if not store.has(key) and self._device.has(key):
                if not store.write(key, partial(self._device.export, key)):
                    break
                saved += 1
                self.meter.saved += 1
        return saved

    def _touch(self, keys: list[BlockKey]) -> None:
        for key in reversed(keys):  # a prefix must outlive its continuations
            self.store.touch(key)

    def _submit(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except Exception:
                logger.exception("blocks could not be saved to the %s tier", self.meter.name)
            self._backlog.release()

        if self._backlog.acquire(blocking=False):
            self._writer.submit(run)
