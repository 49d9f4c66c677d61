"""Finds the blocks that already hold a context's first tokens, or soon will."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from headrace.engine.cache.block_pool import BlockPool
from headrace.engine.cache.context import Context
from headrace.engine.cache.events import BlockKey, BlockRemoved, BlockStored, CacheEvent
from headrace.engine.cache.policies import BlockTable
from headrace.engine.cache.recurrent import RecurrentStates


class CachedPrefix(NamedTuple):
    blocks: int  # its length
    tables: list[BlockTable]  # for each cache group; none if the length is 0
    passed_over: int = 0  # blocks that follow it in the cache, but have no recurrent state


NO_PREFIX = CachedPrefix(0, [])

Locate = Callable[[str, bytes, int], int | None]
"""As `BlockPool.find`."""


class PrefixIndex:
    def __init__(self, total_blocks: int, states: RecurrentStates | None = None) -> None:
        self._states = states
        self.pool = BlockPool(total_blocks, self._announce_removal)
        self.listener: Callable[[CacheEvent], None] | None = None  # hears of the first group
        self._promised: Counter[bytes] = Counter()

    def find(
        self, context: Context, *, with_hidden_states: bool = False, locate: Locate | None = None
    ) -> CachedPrefix:
        """The longest prefix of which every group still has the blocks that it needs.

        Hidden states lie in the first group's slots, so with them all its blocks are needed.
        `locate` looks for blocks and recurrent states in place of their pools.
        """
        if context.has_blocks:
            return NO_PREFIX
        digests, find = context.prefix_digests(), locate or self.pool.find
        count, tables = len(digests), list[BlockTable]()
        matched = 0  # by the blocks alone
        while count and (group := len(tables)) < len(context.policies):
            first = context.policies[group].first_block(count * context.block_size)
            first = 0 if with_hidden_states and group == 0 else first
            blocks = [0] * first
            for digest in digests[first:count]:
                if (block := find(context.tenant, digest, group)) is None:
                    break
                blocks.append(block)
            if len(blocks) < count:  # try again, up to the block that is missing
                count, tables = len(blocks), []
            else:
                tables.append(BlockTable(blocks, released=first))
            if self._states and len(tables) == len(context.policies):
                matched = max(matched, count)
                saved = self._states.latest_saved(context, count, locate)
                count, tables = saved, tables if saved == count else []
        return CachedPrefix(count, tables, max(0, matched - count))

    def publish(self, context: Context) -> None:
        """Offer the blocks that have become full."""
        size, digests = context.block_size, context.hashes.digests
        count = min(context.computed, context.shareable) // size
        context.hashes.extend(context.tokens, count)
        for index in range(context.published, count):
            for group, table in enumerate(context.tables):
                key = BlockKey(context.tenant, digests[index], group)
                if self.pool.publish(table.blocks[index], key) and self.listener and not group:
                    token_ids = context.token_ids(index * size, (index + 1) * size)
                    self.listener(
                        BlockStored(key, digests[index - 1] if index else None, token_ids)
                    )
            context.published = index + 1

    def promise(self, context: Context) -> None:
        """The context has been accepted, so its prompt will be in the cache before long."""
        context.promised = context.prefix_digests()
        self._promised.update(context.promised)

    def withdraw_promise(self, context: Context) -> None:
        for digest in context.promised:
            self._promised[digest] -= 1
            if not self._promised[digest]:
                self._promised.pop(digest)
        context.promised = []

    def expected_hits(self, context: Context) -> int:
        """Tokens that are cached now, or that an earlier request will have cached by then."""
        if context.has_blocks:
            return 0
        prefix, digests = self.find(context), context.prefix_digests()
        count = cached = prefix.blocks + prefix.passed_over
        while count < len(digests) and digests[count] in self._promised:
            count += 1
        return (count if count > cached else prefix.blocks) * context.block_size

    def is_coming(self, context: Context, prefix: CachedPrefix, computing: list[Context]) -> bool:
        """Whether one of those `computing` is about to make this context's prefix longer."""
        digests, index = [] if context.has_blocks else context.prefix_digests(), prefix.blocks
        if index >= len(digests):
            return False
        if states := self._states:
            return any(states.will_save(other, digests, index) for other in computing)
        return any(other.will_publish(index, digests[index]) for other in computing)

    def _announce_removal(self, key: BlockKey) -> None:
        if self.listener and not key.group:
            self.listener(BlockRemoved(key))
