"""Backfill: small requests start ahead of one that does not fit yet, and must not starve it."""

from operator import attrgetter
from weakref import WeakKeyDictionary, WeakSet

from headrace.engine.cache.prefix_index import NO_PREFIX
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Request, Sequence


class Backfill:
    """Remembers who started ahead of each blocked request, so that it can take their room back."""

    def __init__(self, queues: SequenceQueues) -> None:
        self._queues = queues
        self._overtakers: WeakKeyDictionary[Request, WeakSet[Request]] = WeakKeyDictionary()

    def note_started(self, sequence: Sequence, blocked: list[Sequence]) -> None:
        """Records that a sequence has started while the `blocked` ones still wait.

        It counts against another tenant's sequence only if that tenant has nothing running.
        """
        self._overtakers.pop(sequence.request, None)
        for head in blocked:
            tenant = self._queues.tenant_of(head)
            if tenant is self._queues.tenant_of(sequence) or not tenant.running:
                self._overtakers.setdefault(head.request, WeakSet()).add(sequence.request)

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """Picks one of those that overtook a sequence, if it would fit with all of them gone."""
        if not (ahead := self._backfilled_ahead_of(sequence)):
            return None
        queues, cache, context = self._queues, self._queues.cache, sequence.context
        slots = queues.batch_slots.held_by(ahead)
        if queues.batch_slots.free + slots < queues.batch_slots.needed_to_start(sequence):
            return None
        blocks = cache.blocks_to_admit(context, NO_PREFIX)
        blocks += queues.blocks.watermark(context, leaving=slots)
        if cache.pool.free + cache.blocks_freed_by(other.context for other in ahead) < blocks:
            return None
        return max(ahead, key=attrgetter("rank"))

    def _backfilled_ahead_of(self, sequence: Sequence) -> list[Sequence]:
        """Lists the running sequences that overtook it. Other tenants keep their fair shares."""
        if not (overtakers := self._overtakers.get(sequence.request)):
            return []
        queues, ahead = self._queues, []
        for tenant in queues.peers_of(sequence).values():
            slots = blocks = 0
            for other in sorted(tenant.running, key=attrgetter("rank")):
                slots += other.batch_slots
                blocks += sum(len(table.blocks) - table.released for table in other.context.tables)
                if (other.request in overtakers and other.context.recomputable) and (
                    tenant is queues.tenant_of(sequence)
                    or slots > queues.fair_share(other, queues.batch_slots)
                    or blocks > queues.fair_share(other, queues.blocks)
                ):
                    ahead.append(other)
        return ahead
