"""A run of tokens and the cache blocks that hold their keys and values."""

import copy
import sys
from array import array
from collections.abc import Sequence
from hashlib import blake2b

from headrace.engine.cache.block_pool import BlockKey, BlockPool, BlockStored
from headrace.engine.info import ModelInfo
from headrace.engine.inputs import ImageTile

WINDOWED_CHUNK = 256  # most tokens in a step for a windowed context, which bounds its blocks


class Context:
    """Token i is cached in `blocks[i // block_size]`, once i is below `computed`.

    Under a window, whole blocks after the sinks leave `tokens` and `blocks` together, so token
    i, unless it is a sink, stands at position `i + dropped`.
    """

    def __init__(
        self,
        pool: BlockPool,
        info: ModelInfo,
        tenant: str,
        images: Sequence[ImageTile] = (),
        sinks: int = 0,
        window: int = 0,
    ) -> None:
        self.pool = pool
        self.tenant = tenant
        self.images = images
        self.sinks = sinks
        self.window = window
        self.tokens = array("i")
        self.blocks: list[int] = []
        self.computed = 0
        self.dropped = 0
        # Passes that each token takes in a model that exits early; 0 until its gate has spoken.
        self.exit_depths: list[int] | None = [] if info.exits_early else None
        self._full_depth = info.passes
        self._digests: list[bytes] = []
        self._published = 0  # blocks
        # Only up to here are keys and values what any prompt with these tokens would give.
        self._shareable = sinks + window - 1 if window else sys.maxsize
        if not info.prefix_cacheable:
            self._shareable = 0

    @property
    def length(self) -> int:
        """All tokens so far, the dropped ones included."""
        return len(self.tokens) + self.dropped

    @property
    def reserved_blocks(self) -> int:
        """The most that a windowed context ever holds."""
        blocks_for = self.pool.blocks_for
        return blocks_for(self.sinks) + blocks_for(self.window + WINDOWED_CHUNK) + 1

    def append_prompt(self, token_ids: Sequence[int]) -> None:
        self.tokens.extend(token_ids)
        if self.exit_depths is not None:
            self.exit_depths += [self._full_depth] * len(token_ids)

    def append_sampled(self, token_id: int) -> None:
        if self.exit_depths is not None:
            self._shareable = min(self._shareable, len(self.tokens))
            self.exit_depths.append(0)
        self.tokens.append(token_id)

    def truncate(self, length: int) -> None:
        """Take back tokens that were never computed."""
        del self.tokens[length:], self._digests[length // self.pool.block_size :]
        if self.exit_depths is not None:
            del self.exit_depths[length:]

    def slot(self, index: int) -> int:
        block, offset = divmod(index, self.pool.block_size)
        return self.blocks[block] * self.pool.block_size + offset

    def prefix_digests(self) -> list[bytes]:
        """Of the blocks that could come from the cache. The last token is always computed."""
        count = min(len(self.tokens) - 1, self._shareable) // self.pool.block_size
        self._digest_up_to(count)
        return self._digests[:count]

    def cached_prefix(self) -> list[int]:
        found = []
        for digest in self.prefix_digests():
            if (block := self.pool.find(digest)) is None:
                break
            found.append(block)
        return found

    def will_publish(self, index: int, digest: bytes) -> bool:
        """Whether block `index` is still to be computed here, and has this content."""
        return self._published <= index < len(self._digests) and self._digests[index] == digest

    def adopt(self, cached: list[int]) -> None:
        self.pool.hold(cached)
        self.blocks = cached
        self.computed = len(cached) * self.pool.block_size
        self._published = len(cached)

    def blocks_missing(self, start: int, end: int) -> int:
        """How many blocks `extend` would take."""
        return max(0, self.pool.blocks_for(end) - len(self.blocks)) + self._is_shared(start)

    def extend(self, start: int, end: int) -> tuple[int, int] | None:
        """Make tokens `start` to `end` writable. Returns the block copy that this needs, if any."""
        moved = None
        if self._is_shared(start):
            index = start // self.pool.block_size
            moved = self.blocks[index], self.pool.take()
            self.pool.release([moved[0]])
            self.blocks[index] = moved[1]
        while len(self.blocks) * self.pool.block_size < end:
            self.blocks.append(self.pool.take())
        return moved

    def publish(self) -> None:
        size = self.pool.block_size
        count = min(self.computed, self._shareable) // size
        self._digest_up_to(count)
        for index in range(self._published, count):
            key = BlockKey(self.tenant, self._digests[index])
            parent = self._digests[index - 1] if index else None
            token_ids = self.tokens[index * size : (index + 1) * size].tolist()
            self.pool.publish(self.blocks[index], BlockStored(key, parent, token_ids))
            self._published = index + 1

    def slide(self) -> int:
        """Drop the blocks that no later token can see. Returns how many tokens went."""
        size, first = self.pool.block_size, self.pool.blocks_for(self.sinks)
        last = (self.computed - self.window + 1) // size
        if not self.window or last <= first:
            return 0
        self.pool.release(self.blocks[first:last])
        del self.blocks[first:last], self.tokens[first * size : last * size]
        if self.exit_depths is not None:
            del self.exit_depths[first * size : last * size]
        gone = (last - first) * size
        self.computed -= gone
        self.dropped += gone
        self._shareable = 0
        return gone

    def fork(self) -> "Context":
        """A copy that shares every block until one of the two writes."""
        child = copy.copy(self)
        child.tokens = self.tokens[:]
        child.blocks = self.blocks[:]
        child._digests = self._digests[:]
        child.exit_depths = copy.copy(self.exit_depths)
        self.pool.hold(self.blocks)
        return child

    def release(self) -> None:
        self.pool.release(self.blocks)
        self.blocks = []
        self.computed = self._published = 0

    def _is_shared(self, token: int) -> bool:
        index = token // self.pool.block_size
        return index < len(self.blocks) and self.pool.holders(self.blocks[index]) > 1

    def _digest_up_to(self, count: int) -> None:
        size = self.pool.block_size
        for index in range(len(self._digests), count):
            start, end = index * size, (index + 1) * size
            parent = self._digests[-1] if index else blake2b(self.tenant.encode()).digest()
            hasher = blake2b(parent + self.tokens[start:end].tobytes(), digest_size=16)
            for tile in self.images:
                if tile.start < end and start < tile.start + tile.length:
                    hasher.update(tile.digest + tile.start.to_bytes(4))
            self._digests.append(hasher.digest())
