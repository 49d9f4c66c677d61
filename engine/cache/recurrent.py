"""The cache policy of recurrent layers: a state for each context, and where copies are saved.

A state sums up every token before it, and cannot be taken back. So a prefix hits only at a block
boundary where a state was saved, and a rejected draft is undone from a copy.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.engine.cache.context import Context
from headrace.engine.cache.events import BlockKey
from headrace.engine.cache.states import STATE_GROUP, StatePool
from headrace.engine.info import Limits

# A chat template may write the last few tokens of a prompt differently once they are history,
# as Qwen's does with the opening of a thought.
_REWRITTEN_TAIL = 8
_CLOSEST_CHECKPOINTS = 128  # tokens between the states saved along a long prompt
_MOST_CHECKPOINTS = 3


@dataclass(eq=False, slots=True)
class _State:
    position: int  # once the steps in flight have ended; drafts do not count
    prompt_end: int = 0  # the tokens from here on are being generated
    wanted: set[int] = field(default_factory=set)  # positions to save it at, until their step ends
    latest: BlockKey | None = None  # saved among generated tokens; the next such replaces it


class StateSave(NamedTuple):
    """Asks a step to leave in `slot` the context's state after `position` tokens."""

    context: Context
    position: int
    slot: int
    for_cache: bool
    for_rollback: bool  # a draft follows, which may be rejected


class RecurrentStates:
    def __init__(self, limits: Limits, turn_ends: frozenset[int]) -> None:
        self.pool = StatePool(limits.state_slots, limits.saved_states)
        self.on_prompt_state: Callable[[BlockKey], None] | None = None
        self._max_num_seqs = limits.max_num_seqs
        self._block_size = limits.block_size
        self._turn_ends = turn_ends
        self._states: dict[Context, _State] = {}
        self._slots: dict[Context, int] = {}
        # Only these save states as they generate, or a large batch would evict every prompt's.
        self._reply_savers: set[Context] = set()
        self._saving = self._drafting = 0  # slots in steps in flight

    def __contains__(self, context: Context) -> bool:
        return context in self._slots

    @property
    def is_full(self) -> bool:
        """Says whether one more context would take a slot from the prefix cache, or from drafts."""
        return len(self._slots) >= self._max_num_seqs

    def slot(self, context: Context) -> int:
        return self._slots[context]

    def is_intact(self, context: Context) -> bool:
        """Says whether the context's state stands at its last computed token, and not past it."""
        state = self._states.get(context)
        return state is None or state.position == context.computed

    def latest_saved(
        self, context: Context, blocks: int, locate: Callable[..., int | None] | None = None
    ) -> int:
        """Returns the longest prefix, of at most so many `blocks`, that ends at a saved state."""
        digests = context.hashes.digests
        find = (lambda key: locate(*key)) if locate else self.pool.find
        while blocks and find(state_key(context, digests[blocks - 1])) is None:
            blocks -= 1
        return blocks

    def start(self, context: Context, matched: int) -> None:
        """Gives an admitted context its state, and chooses the positions at which to save it.

        Its first `matched` tokens are those of an earlier context.
        """
        if (state := self._states.get(context)) is None:
            hit = context.computed and self._key_at(context, context.computed)
            self._slots[context] = self.pool.resume(hit) if hit else self.pool.take()
            state = self._states[context] = _State(context.computed)
        state.prompt_end = context.length
        boundaries = {end - end % self._block_size for end in self._likely_hits(context, matched)}
        state.wanted = {end for end in boundaries if context.computed < end <= context.shareable}

    def fork(self, parent: Context, child: Context) -> None:
        self._slots[child] = self.pool.take_copy(self._slots[parent])
        self._states[child] = _State(parent.computed, self._states[parent].prompt_end)

    def free_slot(self, context: Context) -> None:
        """Frees the slot of a context that will run no more.

        Steps run in order, so the next may use the slot while this context's last is in flight.
        """
        if context in self._slots:
            self.pool.release(self._slots.pop(context))

    def release(self, context: Context) -> None:
        self.free_slot(context)
        self._states.pop(context, None)
        self._reply_savers.discard(context)

    def will_save(self, context: Context, digests: list[bytes], beyond: int) -> bool:
        """Says whether the context will save a state among these blocks, past the first `beyond`.

        If it has yet to reach the point where it parts from them, it now saves one there.
        """
        if (state := self._states.get(context)) is None:
            return False
        own, size = context.hashes.digests, self._block_size
        both = range(min(len(own), len(digests)))
        common = bisect_left(both, True, key=lambda index: own[index] != digests[index])
        if common > beyond and common * size > state.position:
            state.wanted.add(common * size)
        return any(beyond * size < end <= common * size for end in state.wanted)

    def reserve_snapshot(self) -> int | None:
        """Takes a slot for a state that a tier will restore, if there is room to save one."""
        slot = self.pool.take_untouched() if self._saving < self.pool.most_saved else None
        self._saving += slot is not None
        return slot

    def finish_snapshot(self, slot: int, key: BlockKey | None) -> None:
        """Publishes a reserved slot under `key`, or frees it if the state did not arrive."""
        self._saving -= 1
        if key:
            self.pool.publish(slot, key)
        else:
            self.pool.release(slot)

    def room_for_drafts(self) -> int:
        """Counts the slots left for drafts: those that no context or saved state has a claim to."""
        spare = self.pool.total - self.pool.most_saved - len(self._slots) - self._drafting
        return max(0, min(spare, self.pool.free))

    def advance(self, context: Context, start: int, end: int, drafts: int = 0) -> list[StateSave]:
        """Returns the saves for a step that runs tokens `start` to `end`, and then `drafts`."""
        state, size, last = self._states[context], self._block_size, end + drafts
        state.position = end
        if not drafts and start // size == end // size:
            return []
        saves = []
        for position in range(end, last):
            kept = not position % size and self._saves_reply(context)
            saves.append(StateSave(context, position, self.pool.take(), kept, True))
        self._drafting += drafts
        # The furthest first, in case there is no room for all.
        for position in range(last - last % size, start, -size):
            is_output = position >= state.prompt_end and position == last
            if not (position in state.wanted or (is_output and self._saves_reply(context))):
                continue
            if self._saving < self.pool.most_saved and self.pool.free:
                self._saving += 1
                saves.append(StateSave(context, position, self.pool.take(), True, False))
            else:
                state.wanted.discard(position)
        return sorted(saves, key=lambda save: save.position)

    def finish_save(self, save: StateSave) -> None:
        """Publishes a save whose step has ended, rolls back to it, or drops it.

        The context's `computed` says how many of the step's tokens were accepted.
        """
        context, state = save.context, self._states[save.context]
        state.wanted.discard(save.position)
        self._drafting -= save.for_rollback
        self._saving -= not save.for_rollback
        if save.for_rollback and save.position == context.computed and context in self._slots:
            self.pool.copy(save.slot, self._slots[context])
        if not save.for_cache or save.position > context.computed:
            self.pool.release(save.slot)
            return
        key = self._key_at(context, save.position)
        if save.position < state.prompt_end:
            if self.pool.publish(save.slot, key) and self.on_prompt_state:
                self.on_prompt_state(key)
            return
        if state.latest:
            self.pool.forget(state.latest)
        state.latest = key if self.pool.publish(save.slot, key) else None

    def _saves_reply(self, context: Context) -> bool:
        """Says whether the context's state is saved as it generates. Only the first few are."""
        if context.shareable and len(self._reply_savers) < self.pool.most_saved // 2:
            self._reply_savers.add(context)
        return context in self._reply_savers

    def _likely_hits(self, context: Context, matched: int) -> Iterator[int]:
        """Yields the lengths of this prompt that later prompts are likely to share."""
        yield context.length - 1  # the same again, or a conversation's next turn
        yield context.length - _REWRITTEN_TAIL
        yield matched  # what two prompts share, a third will
        for token in self._turn_ends:
            with suppress(ValueError):  # the first turn is the system prompt
                yield context.tokens.index(token, self._block_size) + 1
        spacing = _CLOSEST_CHECKPOINTS  # for a text with no turns, and another question after it
        while context.length > spacing * (_MOST_CHECKPOINTS + 1):
            spacing *= 2
        yield from range(spacing, context.length, spacing)

    def _key_at(self, context: Context, position: int) -> BlockKey:
        blocks = position // self._block_size
        context.hashes.extend(context.tokens, blocks)
        return state_key(context, context.hashes.digests[blocks - 1])


def state_key(context: Context, digest: bytes) -> BlockKey:
    return BlockKey(context.tenant, digest, STATE_GROUP)
