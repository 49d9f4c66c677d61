"""Decides, before each step, which waiting sequences join the batch."""

from dataclasses import dataclass, field
from functools import cache

from headrace.engine.cache.context import Context
from headrace.engine.cache.prefix_index import NO_PREFIX, CachedPrefix
from headrace.engine.scheduling.backfill import Backfill
from headrace.engine.scheduling.fairness import Tenant, Tenants
from headrace.engine.scheduling.preemption import Preemptor
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Request, Sequence

_LOOKAHEAD = 16  # a step looks past so many of a tenant's requests that do not fit


@dataclass
class _Scan:
    """Records how far one step has got in a tenant's queue."""

    cursor: int = 0
    started: float = 0.0  # tokens, divided by the tenant's weight
    kept_slots: int = 0  # in the batch, for the sequences that wait for a prefix
    tried_adapter_preemption: bool = False
    blocked: set[Request] = field(default_factory=set)  # those that did not fit


class SequenceStarter:
    """Starts every sequence that fits: the least served tenant's first, each queue in order.

    A sequence needs a slot for its adapter, slots in the batch, and blocks. One that does not fit
    holds up nobody, and `Backfill` keeps those that pass it from starving it.
    """

    def __init__(self, queues: SequenceQueues, preemptor: Preemptor, backfill: Backfill) -> None:
        self._queues = queues
        self._preemptor = preemptor
        self._backfill = backfill

    def start_waiting(self, tenants: Tenants, *, keep_reserve: bool = False) -> None:
        """Starts these tenants' sequences. `keep_reserve` leaves room for live requests to come."""
        scans = {tenant: _Scan() for tenant in tenants.values() if tenant.waiting}
        if not scans:
            return
        computing = cache(_computing_prefixes)
        heads: list[Sequence] = []  # each tenant's first that did not fit
        while scans and not (keep_reserve and self._preemptor.is_down_to_reserve()):
            tenant = min(scans, key=lambda tenant: tenant.served + scans[tenant].started)
            scan = scans[tenant]
            if (sequence := self._next_with_adapter_slot(tenant, scan)) is None:
                del scans[tenant]
                continue
            fits = self._find_batch_slots(sequence, scan)
            prefix = self._queues.blocks.cached_prefix(sequence) if fits else NO_PREFIX
            if fits and self._awaits_prefix(sequence, prefix, computing(tenant), scan):
                scan.cursor += 1
                scan.kept_slots += 1
            elif fits and self._admit(sequence, prefix, scan):
                scan.started += sequence.gap / tenant.weight
                computing(tenant).append(sequence.context)
                self._backfill.note_started(sequence, heads)
            elif self._preemptor.must_drain:
                return
            else:
                if not scan.blocked:
                    heads.append(sequence)
                scan.blocked.add(sequence.request)
                is_full = self._queues.batch_slots.free <= scan.kept_slots
                gives_up = is_full or len(scan.blocked) > _LOOKAHEAD
                scan.cursor = len(tenant.waiting) if gives_up else scan.cursor + 1
            if scan.cursor >= len(tenant.waiting):
                del scans[tenant]

    def force_start(self, sequence: Sequence) -> bool:
        """Starts a sequence with no watermark, and if need be without its cached prefix."""
        prefixes = (self._queues.blocks.cached_prefix(sequence), NO_PREFIX)
        if not any(self._queues.admit(sequence, prefix, watermark=0) for prefix in prefixes):
            return False
        self._backfill.note_started(sequence, [])
        return True

    def _next_with_adapter_slot(self, tenant: Tenant, scan: _Scan) -> Sequence | None:
        """Moves past the sequences that wait for their adapter's turn, however many they are."""
        adapters = self._queues.adapters
        while scan.cursor < len(tenant.waiting):
            sequence = tenant.waiting[scan.cursor]
            if not sequence.request.adapter or adapters.claim(sequence):
                return sequence
            if not scan.tried_adapter_preemption and adapters.lacks_slot(sequence):
                scan.tried_adapter_preemption = True
                victims = adapters.victims_for(sequence)
                if victims and all(map(self._preemptor.preempt, victims)):
                    adapters.put_first(sequence)
                    return sequence
                if self._preemptor.must_drain:
                    return None
            scan.cursor += 1
        return None

    def _find_batch_slots(self, sequence: Sequence, scan: _Scan) -> bool:
        """Says whether the batch has room. Only the head of a tenant's queue preempts for it."""
        slots, blocks = self._queues.batch_slots, self._queues.blocks
        if scan.blocked and (sequence.request in scan.blocked or not blocks.may_fit(sequence)):
            return False
        if not (needed := slots.needed_to_start(sequence)):
            return True
        while slots.free < (wanted := needed + scan.kept_slots):
            if scan.blocked:
                return False
            # Blocks come first, or it would empty a slot that it cannot use.
            if blocks.may_fit(sequence):
                if not self._preemptor.make_room(sequence, slots, wanted):
                    return False
            elif not self._preemptor.make_room_for_blocks(sequence):
                return False
        return True

    def _awaits_prefix(
        self, sequence: Sequence, prefix: CachedPrefix, computing: list[Context], scan: _Scan
    ) -> bool:
        """Says whether a longer prefix is being computed by another sequence, or restored."""
        queues, make_room = self._queues, self._preemptor.make_room_for_blocks
        if queues.cache.prefixes.is_coming(sequence.context, prefix, computing):
            return True
        return queues.restorer is not None and queues.restorer.is_coming(
            sequence, prefix, lambda: not scan.blocked and make_room(sequence)
        )

    def _admit(self, sequence: Sequence, prefix: CachedPrefix, scan: _Scan) -> bool:
        queues = self._queues
        while not queues.admit(sequence, prefix, queues.blocks.watermark(sequence.context)):
            if scan.blocked or not self._preemptor.make_room_for_blocks(sequence):
                return False
        return True


def _computing_prefixes(tenant: Tenant) -> list[Context]:
    """Lists the running contexts that have yet to publish blocks whose tokens are known."""
    contexts = (sequence.context for sequence in tenant.running)
    return [context for context in contexts if context.published < len(context.hashes.digests)]
