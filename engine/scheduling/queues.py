"""Which sequences run and which wait, and who gives way when places or blocks run short."""

from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter

from headrace.engine.cache.context import Context
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.cache.prefix_index import NO_PREFIX, CachedPrefix
from headrace.engine.scheduling.demand import DemandEstimator
from headrace.engine.scheduling.fairness import Tenant, Tenants
from headrace.engine.scheduling.sequence import Sequence

Measure = Callable[[Iterable[Sequence]], int]


class SequenceQueues:
    """A sequence waits, runs, or is retired. Its blocks go back only when no step uses them."""

    def __init__(self, cache: KVCacheManager, estimator: DemandEstimator, places: int) -> None:
        self.cache = cache
        self.estimator = estimator
        self.places = places  # in the batch: max_num_seqs
        self.free_places = places
        self.tenants = Tenants()
        self.steps_in_flight = 0
        self.must_drain = False  # a preemption is waiting for the steps in flight to end
        self.preemptions = 0
        self.version = 0  # changes whenever the running sequences may have
        self.vacated_rows: list[int] = []  # that the runner has not heard of

    def add(self, sequence: Sequence) -> None:
        sequence.request.sequences[sequence] = None
        self.cache.prefixes.promise(sequence.context)
        self._enqueue(sequence, self.tenants.join(sequence.request.caller))

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """A sibling on the same blocks. With no place free it waits, and later hits the cache."""
        self.free_places += parent.places - 1
        parent.places = 1
        child = Sequence(
            parent.request,
            self.cache.fork(parent.context),
            choice,
            prerequisite=parent.prerequisite and parent.prerequisite.restarted(),
            generated=parent.generated,
            last_token_at=parent.last_token_at,
        )
        if self.free_places > 0:
            child.request.sequences[child] = None
            self._start(child)
        else:
            self.cache.release(child.context)
            self.add(child)
        return child

    def retire(self, sequence: Sequence) -> None:
        """The one way out: for a finish, an abort and a failure alike."""
        sequence.retired = True
        del sequence.request.sequences[sequence]
        tenant = self.tenants.of(sequence)
        if sequence in tenant.running:
            self._stop(sequence)
        else:
            tenant.dequeue(sequence)
        if not tenant.running and not tenant.waiting:
            del self.tenants[sequence.request.caller.tenant]
        if not sequence.in_flight:
            self.cache.finish(sequence.context)

    def start_waiting(self) -> None:
        """Start all who fit: tenants by how little they were served, each one's queue in order."""
        cursors = {tenant: 0 for tenant in self.tenants.values() if tenant.waiting}
        if not cursors:
            return
        started = dict.fromkeys(cursors, 0.0)
        computing = cache(_computing_prefixes)
        while cursors:
            tenant = min(cursors, key=lambda tenant: tenant.served + started[tenant])
            sequence = tenant.waiting[cursors[tenant]]
            fits = self._claim_places(sequence, tenant, held_for_others=cursors[tenant])
            prefix = self._cached_prefix(sequence) if fits else NO_PREFIX
            if fits and _prefix_is_coming(sequence.context, prefix, computing(tenant)):
                cursors[tenant] += 1
            elif fits and self._claim_blocks(sequence, prefix, tenant):
                started[tenant] += sequence.gap / tenant.weight
                computing(tenant).append(sequence.context)
            elif tenant.running:
                cursors[tenant] = len(tenant.waiting)
            else:
                return  # it is next and holds nothing: let room gather, or small requests starve it
            if cursors[tenant] == len(tenant.waiting):
                del cursors[tenant]

    def is_running(self, sequence: Sequence) -> bool:
        return sequence in self.tenants.of(sequence).running

    def grow(self, sequence: Sequence, end: int) -> None:
        """Give a running sequence blocks up to `end`, preempting for them: perhaps itself."""
        context, start = sequence.context, sequence.scheduled
        while not self.cache.extend(context, start, end):
            if self.cache.has_free(self.cache.blocks_missing(context, start, end)):
                continue  # idle sessions have given theirs up
            victim = self._victim(self._blocks)
            if victim is None or not self._preempt(victim) or not self.is_running(sequence):
                return

    def break_deadlock(self) -> Sequence | None:
        """When nothing can run, clear the way for the oldest. Returns it if even that fails."""
        everyone = [s for t in self.tenants.values() for s in (*t.waiting, *t.running)]
        oldest = min(everyone, key=lambda sequence: sequence.request.order)
        for other in everyone:
            if other.request is oldest.request:
                continue
            if self.is_running(other):
                self._preempt(other)
            else:
                self._take_blocks(other)  # a waiting session still has those of its last turn
        if self.is_running(oldest):
            return None if self.cache.has_free(len(oldest.context.tables)) else oldest
        prefixes = (self._cached_prefix(oldest), NO_PREFIX)
        return None if any(self._admit(oldest, prefix, spare=0) for prefix in prefixes) else oldest

    def _enqueue(self, sequence: Sequence, tenant: Tenant) -> None:
        sequence.scheduled = sequence.context.computed
        tenant.enqueue(sequence, self.estimator.estimate(sequence))

    def _start(self, sequence: Sequence) -> None:
        sequence.scheduled = sequence.context.computed
        self.tenants.of(sequence).running[sequence] = None
        self.free_places -= sequence.places
        self.version += 1

    def _stop(self, sequence: Sequence) -> None:
        del self.tenants.of(sequence).running[sequence]
        self.free_places += sequence.places
        self.version += 1
        if sequence.row is not None:
            self.vacated_rows.append(sequence.row)
            sequence.row = None

    def _claim_places(self, sequence: Sequence, tenant: Tenant, held_for_others: int) -> bool:
        while self.free_places - held_for_others < sequence.places:
            if not self._preempt_richer(tenant, _places, sequence.places + held_for_others):
                return False
        return True

    def _claim_blocks(self, sequence: Sequence, prefix: CachedPrefix, tenant: Tenant) -> bool:
        context = sequence.context
        # Spare blocks for each running sequence, or starting would at once cause preemption.
        while not self._admit(
            sequence, prefix, spare=(self.places - self.free_places) * len(context.tables)
        ):
            wanted = self.cache.peak_blocks(context, context.length)
            if not self._preempt_richer(tenant, self._blocks, wanted):
                return False
        return True

    def _admit(self, sequence: Sequence, prefix: CachedPrefix, spare: int) -> bool:
        if not self.cache.admit(sequence.context, prefix, spare):
            return False
        if sequence.request.cached_tokens is None:
            sequence.request.cached_tokens = sequence.context.computed
        self.tenants.of(sequence).dequeue(sequence)
        self._start(sequence)
        return True

    def _cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        scores = sequence.request.unscored > 0
        return self.cache.prefixes.find(sequence.context, with_hidden_states=scores)

    def _blocks(self, sequences: Iterable[Sequence]) -> int:
        return self.cache.blocks_held(sequence.context for sequence in sequences)

    def _victim(self, held: Measure) -> Sequence | None:
        """The last in rank of the tenant that holds the most for its weight."""
        tenants = list(self.tenants.values())
        if len(tenants) > 1:
            tenants.sort(key=lambda tenant: held(tenant.running) / tenant.weight)
        for tenant in reversed(tenants):
            candidates = [s for s in tenant.running if held is _places or s.context.recomputable]
            if candidates:
                return max(candidates, key=attrgetter("rank"))
        return None

    def _preempt_richer(self, tenant: Tenant, held: Measure, wanted: int) -> bool:
        """The preempted tenant keeps at least as much, so it cannot preempt this one back."""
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
                self._stop(sequence)
                self._take_blocks(sequence)
                sequence.prerequisite = sequence.prerequisite and sequence.prerequisite.restarted()
                self._enqueue(sequence, tenant)
                self.preemptions += 1
        return True

    def _take_blocks(self, sequence: Sequence) -> None:
        if sequence.context.recomputable:
            self.cache.release(sequence.context)
        sequence.scheduled, sequence.expected_hits = sequence.context.computed, 0


def _places(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.places for sequence in sequences)


def _with_siblings(sequence: Sequence) -> list[Sequence]:
    """Beams are of no use apart."""
    return list(sequence.request.sequences) if sequence.request.lockstep else [sequence]


def _computing_prefixes(tenant: Tenant) -> list[Context]:
    """The running contexts with blocks of a known content that are still to be published."""
    contexts = (sequence.context for sequence in tenant.running)
    return [context for context in contexts if context.published < len(context.hashes.digests)]


def _prefix_is_coming(context: Context, prefix: CachedPrefix, computing: list[Context]) -> bool:
    """Whether a running sequence is about to compute this one's next block."""
    digests, index = [] if context.has_blocks else context.prefix_digests(), prefix.blocks
    return index < len(digests) and any(c.will_publish(index, digests[index]) for c in computing)
