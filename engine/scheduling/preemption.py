"""Decides who gives way when batch slots or blocks run short."""

from operator import attrgetter

from headrace.engine.scheduling.backfill import Backfill
from headrace.engine.scheduling.fairness import Tenants
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.resources import Resource
from headrace.engine.scheduling.sequence import Sequence

# This share of the batch slots and the blocks is kept from background work while live requests
# are about. On a GPU, taking them back by preemption stops the overlap of steps.
_LIVE_RESERVE = 0.125


class Preemptor:
    """Sends running sequences back to the queue, to be recomputed from what is still cached.

    Background work goes first, then a tenant that is over its share, and then backfill.
    """

    def __init__(self, queues: SequenceQueues, backfill: Backfill) -> None:
        self.preemptions = 0
        self.must_drain = False  # a preemption is waiting for the steps in flight to end
        self._queues = queues
        self._backfill = backfill

    def preempt(self, victim: Sequence) -> bool:
        """Preempts a sequence. While a step is in flight, it sets `must_drain` and fails."""
        if self._queues.steps_in_flight:
            self.must_drain = True
            return False
        for sequence in _with_beams(victim):
            if self._queues.is_running(sequence):
                self._queues.requeue(sequence)
                self.preemptions += 1
        return True

    def grow(self, sequence: Sequence, end: int) -> None:
        """Gives a running sequence blocks up to `end`, preempting others for them, or itself."""
        queues, cache = self._queues, self._queues.cache
        context, start = sequence.context, sequence.scheduled
        while not cache.extend(context, start, end):
            if cache.ensure_free(cache.blocks_missing(context, start, end)):
                continue  # idle sessions have given theirs up
            victim = _victim(queues.background, queues.blocks)
            victim = victim or _victim(queues.peers_of(sequence), queues.blocks)
            if victim is None or not self.preempt(victim) or not queues.is_running(sequence):
                return

    def make_room(self, sequence: Sequence, resource: Resource, wanted: int) -> bool:
        """Frees some of the `wanted` units for a waiting sequence, and says whether it could.

        For a live sequence, background work gives up the whole reserve at once.
        """
        background = self._queues.background
        if sequence.request.caller.background or not _victim(background, resource):
            freed = self._preempt_over_share(sequence, resource, wanted)
            return freed or self._preempt_backfill(sequence)
        while victim := _victim(background, resource):
            if not self.preempt(victim):
                return False
            if not self.is_down_to_reserve():
                break
        return True

    def make_room_for_blocks(self, sequence: Sequence) -> bool:
        wanted = self._queues.cache.peak_blocks(sequence.context, sequence.context.length)
        return self.make_room(sequence, self._queues.blocks, wanted)

    def is_down_to_reserve(self) -> bool:
        """Says whether no more batch slots or blocks are free than are kept for live requests."""
        slots, pool = self._queues.batch_slots, self._queues.cache.pool
        return slots.free <= slots.total * _LIVE_RESERVE or pool.free <= pool.total * _LIVE_RESERVE

    def _preempt_over_share(self, newcomer: Sequence, resource: Resource, wanted: int) -> bool:
        """Takes from the tenant that holds the most, if that cannot then preempt the newcomer.

        It cannot if it was over its share and the newcomer's tenant stays within its own, or if
        it still holds at least as much as that tenant will.
        """
        queues, held = self._queues, resource.held_by
        tenants, tenant = queues.peers_of(newcomer), queues.tenant_of(newcomer)
        if len(tenants) < 2 or (victim := _victim(tenants, resource)) is None:
            return False
        largest, leaving = queues.tenant_of(victim), _with_beams(victim)
        has_spare_slot = (
            resource is queues.batch_slots and victim.batch_slots > victim.min_batch_slots
        )
        left = held(sequence for sequence in largest.running if sequence not in leaving)
        left += victim.batch_slots - 1 if has_spare_slot else 0
        after = held(tenant.running) + wanted
        if after <= queues.fair_share(newcomer, resource):
            is_fair = held(largest.running) > queues.fair_share(victim, resource)
        else:
            level = after / tenant.weight
            excess = sum(max(0, int(held(t.running) - level * t.weight)) for t in tenants.values())
            # Taking a part of what it needs would only leave that part empty.
            is_fair = left / largest.weight >= level and resource.free + excess >= wanted
        if not is_fair:
            return False
        if not has_spare_slot:
            return self.preempt(victim)
        queues.batch_slots.take_back(victim, 1)
        queues.version += 1
        return True

    def _preempt_backfill(self, sequence: Sequence) -> bool:
        victim = self._backfill.victim_for(sequence)
        return victim is not None and self.preempt(victim)


def _victim(among: Tenants, resource: Resource) -> Sequence | None:
    """Picks the sequence that is last in rank, of the tenant that holds most for its weight."""
    tenants = list(among.values())
    if len(tenants) > 1:
        tenants.sort(key=lambda tenant: resource.held_by(tenant.running) / tenant.weight)
    for tenant in reversed(tenants):
        if candidates := list(filter(resource.is_freed_by_preempting, tenant.running)):
            return max(candidates, key=attrgetter("rank"))
    return None


def _with_beams(sequence: Sequence) -> list[Sequence]:
    """Lists the sequences that must be preempted together: a beam cannot go on alone."""
    return list(sequence.request.sequences) if sequence.request.lockstep else [sequence]
