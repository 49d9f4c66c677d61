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

# Of the places and the blocks, kept from background work while live requests are about. On a
# GPU, taking them back by preemption stops the overlap of steps.
_RESERVE = 0.125


class SequenceQueues:
    """A sequence waits, runs, or is retired. Its blocks go back only when no step uses them."""

    def __init__(self, cache: KVCacheManager, estimator: DemandEstimator, places: int) -> None:
        self.cache = cache
        self.estimator = estimator
        self.places = places  # in the batch: max_num_seqs
        self.free_places = places
        self.tenants = Tenants()  # with live work
        self.background = Tenants()  # with work that gives way to all of theirs
        self.steps_in_flight = 0
        self.must_drain = False  # a preemption is waiting for the steps in flight to end
        self.preemptions = 0
        self.version = 0  # changes whenever the running sequences may have
        self.vacated_rows: list[int] = []  # that the runner has not heard of

    def add(self, sequence: Sequence) -> None:
        sequence.request.sequences[sequence] = None
        self.cache.prefixes.promise(sequence.context)
        self._enqueue(sequence, self._class_of(sequence).join(sequence.request.caller))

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
        tenant = self._tenant_of(sequence)
        if sequence in tenant.running:
            self._stop(sequence)
        else:
            tenant.dequeue(sequence)
        if not tenant.running and not tenant.waiting:
            del self._class_of(sequence)[sequence.request.caller.tenant]
        if not sequence.in_flight:
            self.cache.finish(sequence.context)

    def start_waiting(self) -> None:
        self._start_in_turn(self.tenants, reserve=False)

    def start_background(self, *, shared: bool) -> None:
        """`shared`: more live requests are likely, so leave them room."""
        self._start_in_turn(self.background, reserve=shared)

    def _start_in_turn(self, tenants: Tenants, *, reserve: bool) -> None:
        """Start all who fit: tenants by how little they were served, each one's queue in order."""
        cursors = {tenant: 0 for tenant in tenants.values() if tenant.waiting}
        if not cursors:
            return
        started = dict.fromkeys(cursors, 0.0)
        computing = cache(_computing_prefixes)
        while cursors and not (reserve and self._is_down_to_reserve()):
            tenant = min(cursors, key=lambda tenant: tenant.served + started[tenant])
            sequence = tenant.waiting[cursors[tenant]]
            fits = self._claim_places(sequence, held_for_others=cursors[tenant])
            prefix = self._cached_prefix(sequence) if fits else NO_PREFIX
            if fits and _prefix_is_coming(sequence.context, prefix, computing(tenant)):
                cursors[tenant] += 1
            elif fits and self._claim_blocks(sequence, prefix):
                started[tenant] += sequence.gap / tenant.weight
                computing(tenant).append(sequence.context)
            elif tenant.running:
                cursors[tenant] = len(tenant.waiting)
            else:
                return  # it is next and holds nothing: let room gather, or small requests starve it
            if cursors[tenant] == len(tenant.waiting):
                del cursors[tenant]

    def is_running(self, sequence: Sequence) -> bool:
        return sequence in self._tenant_of(sequence).running

    def grow(self, sequence: Sequence, end: int) -> None:
        """Give a running sequence blocks up to `end`, preempting for them: perhaps itself."""
        context, start = sequence.context, sequence.scheduled
        while not self.cache.extend(context, start, end):
            if self.cache.has_free(self.cache.blocks_missing(context, start, end)):
                continue  # idle sessions have given theirs up
            victim = self._victim(self.background, self._blocks)
            victim = victim or self._victim(self._class_of(sequence), self._blocks)
            if victim is None or not self._preempt(victim) or not self.is_running(sequence):
                return

    def break_deadlock(self) -> Sequence | None:
        """When nothing can run, clear the way for the oldest. Returns it if even that fails."""
        tenants = (*self.tenants.values(), *self.background.values())
        everyone = [s for tenant in tenants for s in (*tenant.waiting, *tenant.running)]
        oldest = min(everyone, key=lambda s: (s.request.caller.background, s.request.order))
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

    def _class_of(self, sequence: Sequence) -> Tenants:
        return self.background if sequence.request.caller.background else self.tenants

    def _tenant_of(self, sequence: Sequence) -> Tenant:
        return self._class_of(sequence).of(sequence)

    def _is_down_to_reserve(self) -> bool:
        pool = self.cache.pool
        return self.free_places <= self.places * _RESERVE or pool.free <= pool.total * _RESERVE

    def _enqueue(self, sequence: Sequence, tenant: Tenant) -> None:
        sequence.scheduled = sequence.context.computed
        tenant.enqueue(sequence, self.estimator.estimate(sequence))

    def _start(self, sequence: Sequence) -> None:
        sequence.scheduled = sequence.context.computed
        self._tenant_of(sequence).running[sequence] = None
        self.free_places -= sequence.places
        self.version += 1

    def _stop(self, sequence: Sequence) -> None:
        del self._tenant_of(sequence).running[sequence]
        self.free_places += sequence.places
        self.version += 1
        if sequence.row is not None:
            self.vacated_rows.append(sequence.row)
            sequence.row = None

    def _claim_places(self, sequence: Sequence, held_for_others: int) -> bool:
        while self.free_places - held_for_others < sequence.places:
            if not self._make_room(sequence, _places, sequence.places + held_for_others):
                return False
        return True

    def _claim_blocks(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        context = sequence.context
        # Spare blocks for each running sequence, or starting would at once cause preemption.
        while not self._admit(
            sequence, prefix, spare=(self.places - self.free_places) * len(context.tables)
        ):
            wanted = self.cache.peak_blocks(context, context.length)
            if not self._make_room(sequence, self._blocks, wanted):
                return False
        return True

    def _admit(self, sequence: Sequence, prefix: CachedPrefix, spare: int) -> bool:
        if not self.cache.admit(sequence.context, prefix, spare):
            return False
        if sequence.request.cached_tokens is None:
            sequence.request.cached_tokens = sequence.context.computed
        self._tenant_of(sequence).dequeue(sequence)
        self._start(sequence)
        return True

    def _cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        scores = sequence.request.unscored > 0
        return self.cache.prefixes.find(sequence.context, with_hidden_states=scores)

    def _blocks(self, sequences: Iterable[Sequence]) -> int:
        return self.cache.blocks_held(sequence.context for sequence in sequences)

    def _victim(self, among: Tenants, held: Measure) -> Sequence | None:
        """The last in rank of the tenant that holds the most for its weight."""
        tenants = list(among.values())
        if len(tenants) > 1:
            tenants.sort(key=lambda tenant: held(tenant.running) / tenant.weight)
        for tenant in reversed(tenants):
            candidates = [s for s in tenant.running if held is _places or s.context.recomputable]
            if candidates:
                return max(candidates, key=attrgetter("rank"))
        return None

    def _make_room(self, sequence: Sequence, held: Measure, wanted: int) -> bool:
        """For one that waits. Background work gives up the whole reserve at once."""
        if sequence.request.caller.background or not self._victim(self.background, held):
            return self._preempt_richer(sequence, held, wanted)
        while victim := self._victim(self.background, held):
            if not self._preempt(victim):
                return False
            if not self._is_down_to_reserve():
                break
        return True

    def _preempt_richer(self, newcomer: Sequence, held: Measure, wanted: int) -> bool:
        """The preempted tenant keeps at least as much, so it cannot preempt this one back."""
        tenants, tenant = self._class_of(newcomer), self._tenant_of(newcomer)
        if len(tenants) < 2 or (victim := self._victim(tenants, held)) is None:
            return False
        rich, leaving = self._tenant_of(victim), _with_siblings(victim)
        left = held(sequence for sequence in rich.running if sequence not in leaving)
        if left / rich.weight < (held(tenant.running) + wanted) / tenant.weight:
            return False
        return self._preempt(victim)

    def _preempt(self, victim: Sequence) -> bool:
        if self.steps_in_flight:
            self.must_drain = True
            return False
        tenant = self._tenant_of(victim)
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
