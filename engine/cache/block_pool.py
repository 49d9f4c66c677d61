"""The cache's blocks: who holds them, which can be found by their content, which go next."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple


class BlockKey(NamedTuple):
    tenant: str
    digest: bytes  # of the tenant and of everything up to the block's end


@dataclass(frozen=True, slots=True)
class BlockStored:
    key: BlockKey
    parent: bytes | None
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class BlockRemoved:
    key: BlockKey


CacheEvent = BlockStored | BlockRemoved


class BlockPool:
    """Every block is held, evictable (unheld, but published) or blank."""

    def __init__(self, total: int, block_size: int) -> None:
        self.total = total
        self.block_size = block_size
        self.listeners: list[Callable[[CacheEvent], None]] = []  # called on the event loop
        self._holders = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so touched memory is reused first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._keys: dict[int, BlockKey] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def take(self) -> int:
        """A block to write in. The caller has checked `free`."""
        if not self._blank:
            self._unpublish(next(iter(self._evictable)))
        block = self._blank.pop()
        self._holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix must outlive its continuations
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._keys:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, content: BlockStored) -> None:
        """Offer a full, computed block for reuse. It is never written again."""
        if content.key.digest in self._by_digest:
            return
        self._by_digest[content.key.digest] = block
        self._keys[block] = content.key
        self._announce(content)

    def flush(self, tenant: str) -> None:
        """Forget a tenant's published blocks. Those in use stay with their holders."""
        for block in [block for block, key in self._keys.items() if key.tenant == tenant]:
            self._unpublish(block)

    def _unpublish(self, block: int) -> None:
        key = self._keys.pop(block)
        del self._by_digest[key.digest]
        if not self._holders[block]:
            del self._evictable[block]
            self._blank.append(block)
        self._announce(BlockRemoved(key))

    def _announce(self, event: CacheEvent) -> None:
        for listener in self.listeners:
            listener(event)
