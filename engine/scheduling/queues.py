"""Which sequences hold a slot and cache blocks, and who gives them up when they run short."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from headrace.engine.cache.block_pool import BlockPool
from headrace.engine.cache.context import Context
from headrace.engine.scheduling.fairness import Tenant, Tenants
from headrace.engine.scheduling.sequence import Sequence

Measure = Callable[[Iterable[Sequence]], int]


class Seating:
    """A sequence waits, runs, or is retired. Its blocks go back only when no step uses them."""

    def __init__(self, pool: BlockPool, slots: int) -> None:
        self.pool = pool
        self.slots = slots
        self.tenants = Tenants()
        self.parked: dict[Context, None] = {}  # idle sessions that can be rebuilt, oldest first
        self.steps_in_flight = 0
        self.must_drain = False  # a preemption is waiting for the steps in flight to end
        self.preemptions = 0

    @property
    def free_slots(self) -> int:
        return self.slots - sum(_slots(tenant.running) for tenant in self.tenants.values())

    def add(self, sequence: Sequence) -> None:
        sequence.request.sequences[sequence] = None
        sequence.scheduled = sequence.context.computed
        self.tenants.join(sequence.request.caller).enqueue(sequence)

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """A sibling on the same blocks. With no slot free it waits, and later hits the cache."""
        parent.slots = 1
        child = Sequence(parent.request, parent.context.fork(), choice, generated=parent.generated)
        if self.free_slots <= 0:
            child.context.release()
            self.add(child)
            return child
        child.scheduled = child.context.computed
        child.request.sequences[child] = self.tenants.of(child).running[child] = None
        return child

    def retire(self, sequence: Sequence) -> None:
        """The one way out: for a finish, an abort and a failure alike."""
        sequence.retired = True
        del sequence.request.sequences[sequence]
        self.tenants.leave(sequence)
        self.release_if_done(sequence)

    def release_if_done(self, sequence: Sequence) -> None:
        if sequence.retired and not sequence.in_flight:
            (sequence.request.hand_back or sequence.context.release)()

    def seat_waiting(self) -> None:
        """Seat all who fit: tenants by how little they were served, each one's queue in order."""
        cursors = {tenant: 0 for tenant in self.tenants.values() if tenant.waiting}
        seated = dict.fromkeys(cursors, 0.0)
        while cursors:
            tenant = min(cursors, key=lambda tenant: tenant.served + seated[tenant])
            sequence = tenant.waiting[cursors[tenant]]
            fits = self._claim_slots(sequence, tenant, held_for_others=cursors[tenant])
            cached = self._cached_prefix(sequence) if fits else []
            if fits and self._prefix_is_coming(sequence, len(cached), tenant):
                cursors[tenant] += 1
            elif fits and self._claim_blocks(sequence, cached, tenant):
                seated[tenant] += sequence.gap / tenant.weight
            elif tenant.running:
                cursors[tenant] = len(tenant.waiting)
            else:
                return  # it is next and holds nothing: let room gather, or small requests starve it
            if cursors[tenant] == len(tenant.waiting):
                del cursors[tenant]

    def make_room(self, sequence: Sequence, end: int) -> bool:
        """Free the blocks that a running sequence needs to grow. It may be preempted itself."""
        context, tenant = sequence.context, self.tenants.of(sequence)
        while not self._has_free(context.blocks_missing(sequence.scheduled, end)):
            victim = self._victim(_blocks)
            if victim is None or not self._preempt(victim) or sequence not in tenant.running:
                return False
        return True

    def break_deadlock(self) -> Sequence | None:
        """When nothing can run, clear the way for the oldest. Returns it if even that fails."""
        everyone = [s for t in self.tenants.values() for s in (*t.waiting, *t.running)]
        oldest = min(everyone, key=lambda sequence: sequence.request.order)
        for other in everyone:
            if other.request is oldest.request:
                continue
            if other in self.tenants.of(other).running:
                self._preempt(other)
            else:
                self._take_blocks(other)  # a waiting session still has those of its last turn
        if oldest in self.tenants.of(oldest).running:
            return None if self._has_free(1) else oldest
        return None if self._seat(oldest, self._cached_prefix(oldest), spare=0) else oldest

    def _claim_slots(self, sequence: Sequence, tenant: Tenant, held_for_others: int) -> bool:
        while self.free_slots - held_for_others < sequence.slots:
            wanted = sequence.slots + held_for_others
            if not self._preempt_richer(tenant, _slots, wanted):
                return False
        return True

    def _claim_blocks(self, sequence: Sequence, cached: list[int], tenant: Tenant) -> bool:
        wanted = self.pool.blocks_for(len(sequence.context.tokens))
        # One spare block for each running sequence, or seating would at once cause preemption.
        while not self._seat(sequence, cached, spare=self.slots - self.free_slots):
            if not self._preempt_richer(tenant, _blocks, wanted):
                return False
        return True

    def _seat(self, sequence: Sequence, cached: list[int], spare: int) -> bool:
        context, request = sequence.context, sequence.request
        end = len(context.tokens)
        if context.window:  # its blocks are reserved, and it takes them chunk by chunk
            end = spare = 0
        revived = sum(not self.pool.holders(block) for block in cached)
        new = max(0, self.pool.blocks_for(end) - len(context.blocks) - len(cached))
        if not self._has_free(new + revived + spare):
            return False
        if not context.blocks:
            context.adopt(cached)
        if not context.window:
            context.extend(context.computed, end)
        sequence.scheduled = context.computed
        if request.cached_tokens is None:
            request.cached_tokens = context.computed + context.dropped
        tenant = self.tenants.of(sequence)
        tenant.dequeue(sequence)
        tenant.running[sequence] = None
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        return [] if sequence.context.blocks else sequence.context.cached_prefix()

    def _prefix_is_coming(self, sequence: Sequence, cached: int, tenant: Tenant) -> bool:
        """Whether a running sequence is about to compute this one's next block."""
        digests = [] if sequence.context.blocks else sequence.context.prefix_digests()
        return cached < len(digests) and any(
            other.context.will_publish(cached, digests[cached]) for other in tenant.running
        )

    def _has_free(self, blocks: int) -> bool:
        while self.pool.free < blocks and self.parked:
            oldest = next(iter(self.parked))
            del self.parked[oldest]
            oldest.release()
        return self.pool.free >= blocks

    def _victim(self, held: Measure) -> Sequence | None:
        """The last in rank of the tenant that holds the most for its weight."""
        tenants = sorted(self.tenants.values(), key=lambda t: held(t.running) / t.weight)
        for tenant in reversed(tenants):
            candidates = [s for s in tenant.running if held is _slots or not s.context.window]
            if candidates:
                return max(candidates, key=attrgetter("rank"))
        return None

    def _preempt_richer(self, tenant: Tenant, held: Measure, wanted: int) -> bool:
        """Preempt from a tenant that is left with no less than this one, so it cannot retort."""
        if len(self.tenants) < 2 or (victim := self._victim(held)) is None:
            return False
        rich, leaving = self.tenants.of(victim), _with_siblings(victim)
        left = held(sequence for sequence in rich.running if sequence not in leaving)
        if left / rich.weight < (held(tenant.running) + wanted) / tenant.weight:
            return False
        return self._preempt(victim)

    def _preempt(self, victim: Sequence) -> bool:
        if self.steps_in_flight:
            self.must_drain = True
            return False
        tenant = self.tenants.of(victim)
        for sequence in _with_siblings(victim):
            if sequence in tenant.running:
                del tenant.running[sequence]
                self._take_blocks(sequence)
                tenant.enqueue(sequence)
                self.preemptions += 1
        return True

    def _take_blocks(self, sequence: Sequence) -> None:
        if not sequence.context.window:  # what left a window cannot be recomputed
            sequence.context.release()
        sequence.scheduled = sequence.context.computed
        sequence.expected_hits, sequence.queued_demand = 0, None


def _slots(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.slots for sequence in sequences)


def _blocks(sequences: Iterable[Sequence]) -> int:
    return len({block for sequence in sequences for block in sequence.context.blocks})


def _with_siblings(sequence: Sequence) -> list[Sequence]:
    """Beams are of no use apart."""
    return list(sequence.request.sequences) if sequence.request.lockstep else [sequence]
