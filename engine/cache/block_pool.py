"""The cache's blocks: who holds them, which can be found by their content, which go next."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from headrace.engine.cache.events import BlockKey


class BlockPool:
    """Every block is held, evictable (unheld, but published) or blank."""

    def __init__(self, total: int, on_evict: Callable[[BlockKey], None]) -> None:
        self.total = total
        self.on_publish: Callable[[BlockKey], None] | None = None
        self._on_evict = on_evict
        self._holders = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so touched memory is reused first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[tuple[str, bytes, int], int] = {}
        self._keys: dict[int, BlockKey] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def free_blocks(self) -> list[int]:
        return [*self._blank, *self._evictable]

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, tenant: str, digest: bytes, group: int) -> int | None:
        return self._by_key.get((tenant, digest, group))

    def key_of(self, block: int) -> BlockKey | None:
        """The very object that it was published with. Safe from any thread, as `find` is."""
        return self._keys.get(block)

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

    def publish(self, block: int, key: BlockKey) -> bool:
        """Offer a full, computed block for reuse. False if another has its content already."""
        if key in self._by_key:
            return False
        self._by_key[key] = block
        self._keys[block] = key
        if self.on_publish:
            self.on_publish(key)
        return True

    def flush(self, tenant: str) -> None:
        """Forget a tenant's published blocks. Those in use stay with their holders."""
        for block in [block for block, key in self._keys.items() if key.tenant == tenant]:
            self._unpublish(block)

    def _unpublish(self, block: int) -> None:
        key = self._keys.pop(block)
        del self._by_key[key]
        if not self._holders[block]:
            del self._evictable[block]
            self._blank.append(block)
        self._on_evict(key)
