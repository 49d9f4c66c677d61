"""Estimates what sequences will still take of the engine, one by one and in sum."""

from dataclasses import dataclass

from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.scheduling.cost import CostModel, Work
from headrace.engine.scheduling.sequence import PREFILL, Demand, Sequence


@dataclass(slots=True)
class Load:
    """Adds up the demands of many sequences."""

    prefill_seconds: float = 0.0
    batch_slots: int = 0
    blocks: int = 0
    sequences: int = 0
    slot_steps: int = 0
    block_steps: int = 0

    def add(self, demand: Demand, times: int = 1) -> None:
        prefill_seconds, steps, batch_slots, blocks, sequences = demand
        self.prefill_seconds += times * prefill_seconds
        self.batch_slots += times * batch_slots
        self.blocks += times * blocks
        self.sequences += times * sequences
        self.slot_steps += times * batch_slots * steps
        self.block_steps += times * blocks * steps

    def merge(self, other: "Load") -> None:
        self.prefill_seconds += other.prefill_seconds
        self.batch_slots += other.batch_slots
        self.blocks += other.blocks
        self.sequences += other.sequences
        self.slot_steps += other.slot_steps
        self.block_steps += other.block_steps


class DemandEstimator:
    def __init__(self, cache: KVCacheManager, cost: CostModel) -> None:
        self._cache = cache
        self._cost = cost
        self._typical_output = 128.0  # tokens, of sequences that were free to stop

    def estimate(self, sequence: Sequence) -> Demand:
        request, context, slots = sequence.request, sequence.context, sequence.batch_slots
        steps = request.max_tokens - sequence.generated
        if request.may_stop_early:
            typical = self._typical_output
            steps = min(steps, int(max(typical - sequence.generated, typical / 2)) + 1)
        # On average a sequence holds half of its output.
        tokens = context.length - sequence.expected_hits + slots * (steps // 2)
        blocks = self._cache.peak_blocks(context, tokens) + slots - 1
        seconds = self._prefill_seconds(sequence) if sequence.phase() is PREFILL else 0.0
        return Demand(seconds, steps, slots, blocks, 1 if sequence.generated else request.width)

    def note_finished(self, sequence: Sequence) -> None:
        if sequence.request.may_stop_early and sequence.generated:
            self._typical_output += 0.1 * (sequence.generated - self._typical_output)

    def _prefill_seconds(self, sequence: Sequence) -> float:
        context, start = sequence.context, max(sequence.scheduled, sequence.expected_hits)
        images = sequence.request.images
        work = images.remaining(start) if images else Work()
        work = work.plus(
            context.length - start, context.keys_before(start), sequence.request.unscored
        )
        most_keys = self._cache.peak_blocks(context, context.length) * context.block_size
        return self._cost.added_seconds(
            work._replace(pairs=min(work.pairs, work.tokens * most_keys))
        )
