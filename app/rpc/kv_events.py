"""The prefix cache's changes, as numbered batches that a router can follow and resume."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator

from smg_grpc_proto.generated import common_pb2 as pb

from headrace.app.rpc.interceptor import OutOfRangeError
from headrace.engine.cache.events import BlockRemoved, BlockStored, CacheEvent

# Sizes count the numbers in a batch: token ids and block hashes.
_BATCH_SIZE = 1 << 15
_HISTORY_SIZE = 1 << 20
_BATCH_OVERHEAD = 256  # a message's own memory, so that tiny batches are bounded too


class EventLog:
    """One tenant's latest batches. A subscriber is only a cursor, so a slow one costs nothing."""

    def __init__(self, history_size: int = _HISTORY_SIZE) -> None:
        self._room = history_size
        self._batches: deque[tuple[pb.KvEventBatch, int]] = deque()  # with their sizes
        self._next_number = 1
        self._event_ids = itertools.count(1)
        self._open: pb.KvEventBatch | None = None
        self._open_size = 0
        self._changed = asyncio.Event()
        self._closed = False

    def record(self, event: CacheEvent) -> None:
        """Events of one turn of the event loop, so of one step, share a batch."""
        if self._open is None:
            self._open = pb.KvEventBatch(sequence_number=self._next_number, timestamp=time.time())
            self._open_size = _BATCH_OVERHEAD
            asyncio.get_running_loop().call_soon(self._seal)
        if isinstance(event, BlockStored):
            self._add_stored(self._open, event)
        else:
            self._add_removed(self._open, event)
        if self._open_size >= _BATCH_SIZE:
            self._seal()

    def follow(self, start: int) -> AsyncIterator[pb.KvEventBatch]:
        """From batch `start` on, until the log is closed. With 0, only what is yet to come."""
        cursor = start or self._next_number
        self._check(cursor)
        return self._follow(cursor)

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def _follow(self, cursor: int) -> AsyncIterator[pb.KvEventBatch]:
        while not self._closed:
            if cursor == self._next_number:
                self._changed.clear()
                await self._changed.wait()
                continue
            self._check(cursor)
            yield self._batches[cursor - self._next_number][0]
            cursor += 1

    def _check(self, cursor: int) -> None:
        oldest = self._next_number - len(self._batches)
        if not oldest <= cursor <= self._next_number:
            raise OutOfRangeError(
                f"KV event batch {cursor} cannot be replayed: a stream can start between "
                f"{oldest} and {self._next_number}, or at 0 for live events"
            )

    def _add_stored(self, batch: pb.KvEventBatch, block: BlockStored) -> None:
        parent = None if block.parent is None else _block_hash(block.parent)
        chain = batch.events[-1].stored.blocks if batch.events else ()
        if not chain or chain[-1].block_hash != parent:
            stored = pb.KvBlocksStored(parent_block_hash=parent)
            batch.events.add(event_id=next(self._event_ids), stored=stored)
        size = len(block.token_ids)
        block_hash = _block_hash(block.key.digest)
        batch.events[-1].stored.blocks.add(
            block_hash=block_hash, token_ids=block.token_ids, block_size=size
        )
        self._open_size += size + 1

    def _add_removed(self, batch: pb.KvEventBatch, block: BlockRemoved) -> None:
        if not batch.events or not batch.events[-1].HasField("removed"):
            batch.events.add(event_id=next(self._event_ids))
        batch.events[-1].removed.block_hashes.append(_block_hash(block.key.digest))
        self._open_size += 1

    def _seal(self) -> None:
        if self._open is None:
            return
        self._batches.append((self._open, self._open_size))
        self._room -= self._open_size
        self._open = None
        self._next_number += 1
        while self._room < 0:
            self._room += self._batches.popleft()[1]
        self._changed.set()


class KvEvents:
    """A tenant's log begins with its first subscriber, and outlives it, so that it can resume."""

    def __init__(self) -> None:
        self._logs: dict[str, EventLog] = {}

    def record(self, event: CacheEvent) -> None:
        if log := self._logs.get(event.key.tenant):
            log.record(event)

    def follow(self, tenant: str, start: int) -> AsyncIterator[pb.KvEventBatch]:
        if tenant not in self._logs:
            self._logs[tenant] = EventLog()
        return self._logs[tenant].follow(start)

    def close(self) -> None:
        for log in self._logs.values():
            log.close()


def _block_hash(digest: bytes) -> int:
    return int.from_bytes(digest[:8], signed=True)
