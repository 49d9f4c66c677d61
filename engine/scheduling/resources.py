"""The two things that a running sequence holds: slots in the batch, and blocks of the KV cache."""

from collections.abc import Callable, Iterable
from typing import Protocol

from headrace.engine.cache.context import Context
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.cache.prefix_index import CachedPrefix
from headrace.engine.scheduling.sequence import Sequence


class Resource(Protocol):
    """Preemption and fairness treat batch slots and blocks alike, through this interface."""

    @property
    def total(self) -> int: ...

    @property
    def free(self) -> int: ...

    def held_by(self, sequences: Iterable[Sequence]) -> int:
        """Counts the units that these sequences hold between them."""

    def is_freed_by_preempting(self, sequence: Sequence) -> bool:
        """Says whether the sequence gives its units back when it is preempted."""


class BatchSlots:
    """Counts the `max_num_seqs` slots of the batch. It is a `Resource`.

    A running sequence holds one. It may hold more, for the choices or beams that will join it.
    """

    def __init__(self, total: int, is_running: Callable[[Sequence], bool]) -> None:
        self.total = total
        self.free = total
        self._is_running = is_running

    def held_by(self, sequences: Iterable[Sequence]) -> int:
        return sum(sequence.batch_slots for sequence in sequences)

    def is_freed_by_preempting(self, sequence: Sequence) -> bool:
        return True

    def needed_to_start(self, sequence: Sequence) -> int:
        """Counts the free slots that a waiting sequence needs. Preempted beams resume together."""
        if not (sequence.request.lockstep and sequence.generated):
            return sequence.min_batch_slots
        beams = sequence.request.sequences
        return len(beams) - self.held_by(filter(self._is_running, beams))

    def assign(self, sequence: Sequence) -> None:
        """Sets how many slots a sequence that is about to start will hold.

        A prompt takes free ones for its forks. The first beam to resume takes all that its
        siblings need, and hands one over as each of them resumes.
        """
        request = sequence.request
        if not sequence.generated:
            sequence.batch_slots = min(request.width, self.free)
        elif request.lockstep:
            sequence.batch_slots = max(1, self.needed_to_start(sequence))
            for beam in request.sequences:
                if beam.batch_slots > 1 and self._is_running(beam):
                    self.take_back(beam, 1)
                    break

    def take_back(self, sequence: Sequence, count: int) -> None:
        """Frees `count` of the slots that a running sequence holds for its siblings."""
        sequence.batch_slots -= count
        self.free += count


class CacheBlocks:
    """Answers the scheduler's questions about sequences' blocks. It is a `Resource`."""

    def __init__(self, cache: KVCacheManager, batch_slots: BatchSlots) -> None:
        self._cache = cache
        self._batch_slots = batch_slots

    @property
    def total(self) -> int:
        return self._cache.pool.total

    @property
    def free(self) -> int:
        return self._cache.pool.free

    def held_by(self, sequences: Iterable[Sequence]) -> int:
        return self._cache.blocks_held(sequence.context for sequence in sequences)

    def is_freed_by_preempting(self, sequence: Sequence) -> bool:
        return sequence.context.recomputable

    def watermark(self, context: Context, leaving: int = 0) -> int:
        """Counts the blocks that must stay free when this context starts.

        That is a next block for each running sequence, or the start would at once cause a
        preemption. `leaving` is the number of batch slots that are about to be freed.
        """
        slots = self._batch_slots
        return (slots.total - slots.free - leaving) * len(context.tables)

    def may_fit(self, sequence: Sequence) -> bool:
        """Guesses whether a waiting sequence's blocks fit, without a search of the prefix cache."""
        cache, context = self._cache, sequence.context
        new = context.length - max(context.computed, sequence.expected_hits)
        blocks = cache.peak_blocks(context, min(new, context.lookahead)) - len(context.tables)
        return blocks <= cache.pool.free or bool(cache.idle)

    def cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        scores = sequence.request.unscored > 0
        return self._cache.prefixes.find(sequence.context, with_hidden_states=scores)

    def take_back(self, sequence: Sequence) -> None:
        """Frees the blocks of a sequence that is not running, if they can be computed again."""
        if sequence.context.recomputable:
            self._cache.release(sequence.context)
        sequence.scheduled, sequence.expected_hits = sequence.context.computed, 0
