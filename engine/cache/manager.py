"""Gives contexts their blocks and takes them back. The scheduler asks it only what fits."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from headrace.engine.cache.context import Context
from headrace.engine.cache.hashes import BlockHashes
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.policies import (
    UNLIMITED,
    BlockTable,
    CachePolicy,
    OwnCache,
    SlidingWindow,
)
from headrace.engine.cache.prefix_index import CachedPrefix, PrefixIndex
from headrace.engine.cache.recurrent import RecurrentStates
from headrace.engine.info import Limits, ModelInfo
from headrace.engine.inputs import PromptImage


def layer_policies(layout: CacheLayout, limits: Limits) -> list[CachePolicy]:
    """Returns the policy of each cache group."""
    size, lookahead = limits.block_size, 2 * limits.max_num_batched_tokens  # two steps in flight
    if limits.least_tokens:
        return [OwnCache(size, limits.least_tokens)]
    return [SlidingWindow(size, w, lookahead) if w else CachePolicy(size) for w in layout.windows]


class KVCacheManager:
    def __init__(self, info: ModelInfo, limits: Limits, layout: CacheLayout) -> None:
        self.states = RecurrentStates(limits, info.eos_token_ids) if limits.state_slots else None
        self.prefixes = PrefixIndex(limits.cache_blocks, self.states)
        self.pool = self.prefixes.pool
        self.idle: dict[Context, None] = {}  # the first to lose their blocks, oldest first
        self.on_finish: Callable[[Context], None] | None = None
        self.own_cache = info.own_cache
        self._info = info
        self._block_size = limits.block_size
        self._policies = layer_policies(layout, limits)
        self._copies: list[tuple[int, int]] = []

    def new_context(
        self,
        tenant: str,
        images: Sequence[PromptImage] = (),
        policy: CachePolicy | None = None,
        salt: str = "",
        adapter: bytes = b"",
    ) -> Context:
        """Makes an empty context.

        `policy` takes the place of every group's own. `adapter` is a LoRA adapter's digest.
        """
        policies = [policy] * len(self._policies) if policy else self._policies
        # No text has the byte 0xFF, so no salt can lead into another tenant's blocks.
        root = b"\xff".join(part.encode() for part in ([tenant, salt] if salt else [tenant]))
        root += b"\xfe" + adapter if adapter else b""  # nor has any text this byte
        hashes = BlockHashes(root, images, self._block_size)
        return Context(tenant, policies, hashes, self._info)

    def peak_blocks(self, context: Context, length: int) -> int:
        return sum(policy.peak_blocks(length) for policy in context.policies)

    def blocks_held(self, contexts: Iterable[Context]) -> int:
        tables = (table for context in contexts for table in context.tables)
        return len({block for table in tables for block in table.held})

    def ensure_free(self, blocks: int) -> bool:
        """Evicts idle contexts until so many blocks are free, and says whether they are."""
        while self.pool.free < blocks and self.idle:
            self.release(next(iter(self.idle)))
        return self.pool.free >= blocks

    def blocks_to_admit(self, context: Context, prefix: CachedPrefix) -> int:
        """Counts the free blocks that `admit` would take."""
        revived = sum(not self.pool.holders(b) for table in prefix.tables for b in table.held)
        ends = self._admitted_ends(context, prefix)
        return revived + sum(map(self._new_blocks_for, prefix.tables or context.tables, ends))

    def blocks_freed_by(self, contexts: Iterable[Context]) -> int:
        """Counts the blocks that would become free if all these contexts were released."""
        held = Counter(b for context in contexts for table in context.tables for b in table.held)
        return sum(count == self.pool.holders(block) for block, count in held.items())

    def admit(self, context: Context, prefix: CachedPrefix, watermark: int) -> bool:
        """Gives a context its prefix and its first blocks, if `watermark` more then stay free."""
        watermark = watermark if context.recomputable else 0
        # Counted afresh each time: an idle context may hold the prefix, and free nothing by going.
        while self.pool.free < self.blocks_to_admit(context, prefix) + watermark:
            if not self.idle:
                return False
            self.release(next(iter(self.idle)))
        if not self._ensure_state_slot(context):
            return False
        ends = self._admitted_ends(context, prefix)
        if prefix.blocks:
            context.tables, context.published = prefix.tables, prefix.blocks
            context.computed = prefix.blocks * self._block_size
            for table in prefix.tables:
                self.pool.hold(table.held)
        self._grow(context, ends)
        if self.states:
            self.states.start(context, (prefix.blocks + prefix.passed_over) * self._block_size)
        return True

    def fork_state(self, parent: Context, child: Context) -> bool:
        """Give a fork a copy of its parent's recurrent state, unless there is no room."""
        if self.own_cache:
            return self._unshare(child)
        if not self._ensure_state_slot(child):
            return False
        if self.states:
            self.states.fork(parent, child)
        return True

    def hold_idle(self, context: Context, prefix: CachedPrefix) -> None:
        """Let a context that will not run hold its prefix, until the blocks are needed."""
        context.tables = prefix.tables
        for table in prefix.tables:
            self.pool.hold(table.held)
        self.idle[context] = None

    def blocks_missing(self, context: Context, start: int, end: int) -> int:
        """Counts the blocks that `extend` would take."""
        if end <= context.writable:
            return 0
        missing = 0
        for table in context.tables:
            missing += self._new_blocks_for(table, end) + self._is_shared(table, start)
        return missing

    def extend(self, context: Context, start: int, end: int) -> bool:
        """Make positions `start` to `end` writable, if the free blocks are enough."""
        if end <= context.writable:
            return True
        if self.blocks_missing(context, start, end) > self.pool.free:
            return False
        for table in context.tables:
            if self._is_shared(table, start):  # copy on write
                index = start // self._block_size - table.dropped
                shared, table.blocks[index] = table.blocks[index], self.pool.take()
                self.pool.release([shared])
                self._copies.append((shared, table.blocks[index]))
                context.note_edit(index)
        self._grow(context, [end] * len(context.tables))
        return True

    def blocks_to_copy(self) -> set[int]:
        """Returns the blocks that the next step will copy from or to, whoever then holds them."""
        return {block for pair in self._copies for block in pair}

    def take_copies(self) -> list[tuple[int, int]]:
        """Hands over the pairs of source and target that the next step must copy before it runs."""
        copies, self._copies = self._copies, []
        return copies

    def publish_and_trim(self, context: Context, needed_from: int) -> None:
        """Publish what was computed, and give back what no token from `needed_from` on sees."""
        self.prefixes.publish(context)
        for policy, table in zip(context.policies, context.tables, strict=True):
            if gone := policy.trim(table, needed_from):
                self.pool.release(gone)
        if context.sink_window:
            context.forget_dropped()

    def fork(self, context: Context) -> Context:
        """Returns a copy of the context, which shares every block until one of the two writes."""
        context.writable = 0
        for table in context.tables:
            self.pool.hold(table.held)
        return context.copy()

    def release(self, context: Context) -> None:
        self.idle.pop(context, None)
        if self.states:
            self.states.release(context)
        # By position, so that the groups of one prefix are evicted together.
        held = [(i, b) for t in context.tables for i, b in enumerate(t.held, t.released)]
        self.pool.release([block for _, block in sorted(held)])
        context.tables = [BlockTable() for _ in context.tables]
        context.computed = context.writable = context.published = 0

    def finish(self, context: Context) -> None:
        """Frees a context that no sequence or step uses any more, or returns it to its session."""
        self.prefixes.withdraw_promise(context)
        if self.on_finish:
            self.on_finish(context)
        if not context.owner or (self.states and not self.states.is_intact(context)):
            self.release(context)
        if context.owner:
            context.owner.take_back()

    def flush(self, tenant: str) -> None:
        """Forget all that the prefix cache has of a tenant."""
        self.pool.flush(tenant)
        if self.states:
            self.states.pool.flush(tenant)

    def _unshare(self, context: Context) -> bool:
        """A model's own cache is copied whole for a fork, which must pay in blocks of its own."""
        (table,) = context.tables
        if not self.ensure_free(len(shared := table.blocks)):
            return False
        table.blocks = [self.pool.take() for _ in shared]
        self._copies += zip(shared, table.blocks, strict=True)
        self.pool.release(shared)
        return True

    def _ensure_state_slot(self, context: Context) -> bool:
        """Evicts idle contexts until this one can have a recurrent state, and says if it can."""
        if self.states is None or context in self.states:
            return True
        while self.states.is_full and self.idle:
            self.release(next(iter(self.idle)))
        return self.states.pool.free > 0

    def _admitted_ends(self, context: Context, prefix: CachedPrefix) -> list[int]:
        computed = prefix.blocks * self._block_size or context.computed
        return [policy.admitted_tokens(context.length, computed) for policy in context.policies]

    def _new_blocks_for(self, table: BlockTable, tokens: int) -> int:
        return max(0, -(-tokens // self._block_size) - table.dropped - len(table.blocks))

    def _is_shared(self, table: BlockTable, position: int) -> bool:
        index = position // self._block_size - table.dropped
        return index < len(table.blocks) and self.pool.holders(table.blocks[index]) > 1

    def _grow(self, context: Context, ends: list[int]) -> None:
        shortest = UNLIMITED
        for table, end in zip(context.tables, ends, strict=True):
            if count := self._new_blocks_for(table, end):
                context.note_edit(len(table.blocks))
                for _ in range(count):
                    table.blocks.append(self.pool.take())
            shortest = min(shortest, len(table.blocks) + table.dropped)
        context.writable = shortest * self._block_size
