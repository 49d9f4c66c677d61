"""Which sequences run and which wait, and who gives way when places or blocks run short."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from weakref import WeakKeyDictionary, WeakSet

from headrace.engine.cache.context import Context
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.cache.prefix_index import NO_PREFIX, CachedPrefix
from headrace.engine.scheduling.adapters import AdapterTurns
from headrace.engine.scheduling.demand import DemandEstimator
from headrace.engine.scheduling.fairness import Tenant, Tenants
from headrace.engine.scheduling.restoring import PrefixRestorer
from headrace.engine.scheduling.sequence import Request, Sequence

Measure = Callable[[Iterable[Sequence]], int]

# Of the places and the blocks, kept from background work while live requests are about. On a
# GPU, taking them back by preemption stops the overlap of steps.
_RESERVE = 0.125
_LOOKAHEAD = 16  # of a tenant's requests that do not fit, so many are looked past in each step


@dataclass
class _Turn:
    """How far one step has got in a tenant's queue."""

    cursor: int = 0
    started: float = 0.0  # tokens, divided by the weight
    kept_places: int = 0  # for those that wait for a prefix
    asked_for_slot: bool = False  # to be taken from others, for an adapter
    blocked: set[Request] = field(default_factory=set)


class SequenceQueues:
    """A sequence waits, runs, or is retired. Its blocks go back only when no step uses them."""

    def __init__(
        self, cache: KVCacheManager, estimator: DemandEstimator, places: int, lora_slots: int = 0
    ) -> None:
        self.cache = cache
        self.adapters = AdapterTurns(lora_slots)
        self.estimator = estimator
        self.places = places  # in the batch: max_num_seqs
        self.free_places = places
        self.tenants = Tenants()  # with live work
        self.background = Tenants()  # with work that gives way to all of theirs
        self.restorer: PrefixRestorer | None = None
        self.steps_in_flight = 0
        self.must_drain = False  # a preemption is waiting for the steps in flight to end
        self.preemptions = 0
        self.version = 0  # changes whenever the running sequences may have
        self.vacated_rows: list[int] = []  # that the runner has not heard of
        # For a request that did not fit, those that went ahead in the room that it was gathering.
        self._overtakers: WeakKeyDictionary[Request, WeakSet[Request]] = WeakKeyDictionary()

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
        if self.free_places > 0 and self.cache.fork_state(parent.context, child.context):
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
            self._dequeue(sequence)
        if not tenant.running and not tenant.waiting:
            del self._class_of(sequence)[sequence.request.caller.tenant]
        if not sequence.in_flight:
            self.cache.finish(sequence.context)
        elif self.cache.states and not sequence.context.owner:
            self.cache.states.vacate(sequence.context)

    def start_waiting(self) -> None:
        self._start_in_turn(self.tenants, reserve=False)

    def start_background(self, *, shared: bool) -> None:
        """`shared`: more live requests are likely, so leave them room."""
        self._start_in_turn(self.background, reserve=shared)

    def _start_in_turn(self, tenants: Tenants, *, reserve: bool) -> None:
        """Start all who fit: tenants by how little they were served, each one's queue in order.

        One that does not fit holds up nobody. So that smaller ones cannot starve it, it takes
        back what they went ahead with as soon as that is all that it lacks.
        """
        turns = {tenant: _Turn() for tenant in tenants.values() if tenant.waiting}
        if not turns:
            return
        computing = cache(_computing_prefixes)
        heads: list[Sequence] = []  # each tenant's first that did not fit
        while turns and not (reserve and self._is_down_to_reserve()):
            tenant = min(turns, key=lambda tenant: tenant.served + turns[tenant].started)
            turn = turns[tenant]
            if (sequence := self._next_with_a_slot(tenant, turn)) is None:
                del turns[tenant]
                continue
            fits = self._claim_places(sequence, turn)
            prefix = self._cached_prefix(sequence) if fits else NO_PREFIX
            if fits and self._awaits_prefix(sequence, prefix, computing(tenant), turn):
                turn.cursor += 1
                turn.kept_places += 1
            elif fits and self._claim_blocks(sequence, prefix, turn):
                turn.started += sequence.gap / tenant.weight
                computing(tenant).append(sequence.context)
                self._note_overtaking(sequence, heads)
            elif self.must_drain:
                return
            else:
                if not turn.blocked:
                    heads.append(sequence)
                turn.blocked.add(sequence.request)
                is_hopeless = self.free_places <= turn.kept_places or len(turn.blocked) > _LOOKAHEAD
                turn.cursor = len(tenant.waiting) if is_hopeless else turn.cursor + 1
            if turn.cursor >= len(tenant.waiting):
                del turns[tenant]

    def is_running(self, sequence: Sequence) -> bool:
        return sequence in self._tenant_of(sequence).running

    def spare_blocks(self, context: Context, leaving: int = 0) -> int:
        """To stay free for the running when this starts, or it would at once cause preemption."""
        return (self.places - self.free_places - leaving) * len(context.tables)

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
        tenant.enqueue(sequence, demand := self.estimator.estimate(sequence))
        if sequence.request.adapter:
            self.adapters.note_queued(sequence, demand.steps)

    def _dequeue(self, sequence: Sequence) -> None:
        self._tenant_of(sequence).dequeue(sequence)
        if sequence.request.adapter:
            self.adapters.note_dequeued(sequence)

    def _start(self, sequence: Sequence) -> None:
        sequence.scheduled = sequence.context.computed
        self._tenant_of(sequence).running[sequence] = None
        if sequence.request.adapter:
            self.adapters.note_started(sequence)
        self.free_places -= sequence.places
        self.version += 1

    def _stop(self, sequence: Sequence) -> None:
        del self._tenant_of(sequence).running[sequence]
        if sequence.request.adapter:
            self.adapters.note_stopped(sequence)
        self.free_places += sequence.places
        self.version += 1
        if sequence.row is not None:
            self.vacated_rows.append(sequence.row)
            sequence.row = None

    def _next_with_a_slot(self, tenant: Tenant, turn: _Turn) -> Sequence | None:
        """Those that wait for their adapter's turn hold up nobody, however many they are."""
        while turn.cursor < len(tenant.waiting):
            sequence = tenant.waiting[turn.cursor]
            if not sequence.request.adapter or self.adapters.claim(sequence):
                return sequence
            if not turn.asked_for_slot and self.adapters.lacks_slot(sequence):
                turn.asked_for_slot = True
                owed = self.adapters.must_yield_to(sequence)
                if owed and all(map(self._preempt, owed)):
                    self.adapters.put_first(sequence)
                    return sequence
                if self.must_drain:
                    return None
            turn.cursor += 1
        return None

    def _claim_places(self, sequence: Sequence, turn: _Turn) -> bool:
        """Only the first in a tenant's queue may preempt; those behind it take what is free."""
        if turn.blocked and (sequence.request in turn.blocked or not self._may_fit(sequence)):
            return False
        if not (lacking := self._places_lacking(sequence)):
            return True
        while self.free_places < (wanted := lacking + turn.kept_places):
            if turn.blocked:
                return False
            # Blocks first, or it would empty a place that it cannot use.
            if self._may_fit(sequence):
                if not self._make_room(sequence, _places, wanted):
                    return False
            elif not self._make_room_for_blocks(sequence):
                return False
        return True

    def _places_lacking(self, sequence: Sequence) -> int:
        if not (sequence.request.lockstep and sequence.generated):
            return sequence.least_places
        beams = sequence.request.sequences
        return len(beams) - _places(beam for beam in beams if self.is_running(beam))

    def _may_fit(self, sequence: Sequence) -> bool:
        """A guess at its blocks, which spares a search of the prefix cache."""
        context = sequence.context
        new = context.length - max(context.computed, sequence.expected_hits)
        blocks = self.cache.peak_blocks(context, min(new, context.lookahead)) - len(context.tables)
        return blocks <= self.cache.pool.free or bool(self.cache.idle)

    def _awaits_prefix(
        self, sequence: Sequence, prefix: CachedPrefix, computing: list[Context], turn: _Turn
    ) -> bool:
        if self.cache.prefixes.is_coming(sequence.context, prefix, computing):
            return True
        return self.restorer is not None and self.restorer.is_coming(
            sequence, prefix, lambda: not turn.blocked and self._make_room_for_blocks(sequence)
        )

    def _claim_blocks(self, sequence: Sequence, prefix: CachedPrefix, turn: _Turn) -> bool:
        while not self._admit(sequence, prefix, self.spare_blocks(sequence.context)):
            if turn.blocked or not self._make_room_for_blocks(sequence):
                return False
        return True

    def _make_room_for_blocks(self, sequence: Sequence) -> bool:
        wanted = self.cache.peak_blocks(sequence.context, sequence.context.length)
        return self._make_room(sequence, self._blocks, wanted)

    def _assign_places(self, sequence: Sequence) -> None:
        """A prompt keeps free places for its forks, and the first beam back for the others."""
        request = sequence.request
        if not sequence.generated:
            sequence.places = min(request.width, self.free_places)
        elif request.lockstep:
            sequence.places = max(1, self._places_lacking(sequence))
            for beam in request.sequences:
                if beam.places > 1 and self.is_running(beam):
                    self._give_up_place(beam)
                    break

    def _give_up_place(self, sequence: Sequence) -> None:
        sequence.places -= 1
        self.free_places += 1
        self.version += 1

    def _admit(self, sequence: Sequence, prefix: CachedPrefix, spare: int) -> bool:
        if not self.cache.admit(sequence.context, prefix, spare):
            return False
        if sequence.request.cached_tokens is None:
            sequence.request.cached_tokens = sequence.context.computed
        self._dequeue(sequence)
        self._overtakers.pop(sequence.request, None)
        self._assign_places(sequence)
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
            return self._preempt_richer(sequence, held, wanted) or self._recall(sequence)
        while victim := self._victim(self.background, held):
            if not self._preempt(victim):
                return False
            if not self._is_down_to_reserve():
                break
        return True

    def _preempt_richer(self, newcomer: Sequence, held: Measure, wanted: int) -> bool:
        """The preempted tenant keeps at least as much, or it had more than its share and this one
        will not. Either way it cannot preempt this one back.
        """
        tenants, tenant = self._class_of(newcomer), self._tenant_of(newcomer)
        if len(tenants) < 2 or (victim := self._victim(tenants, held)) is None:
            return False
        rich, leaving = self._tenant_of(victim), _with_siblings(victim)
        has_unused = held is _places and victim.places > victim.least_places
        left = held(sequence for sequence in rich.running if sequence not in leaving)
        left += victim.places - 1 if has_unused else 0
        after = held(tenant.running) + wanted
        if after <= self._share(newcomer, held):
            is_fair = held(rich.running) > self._share(victim, held)
        else:
            level = after / tenant.weight
            excess = sum(max(0, int(held(t.running) - level * t.weight)) for t in tenants.values())
            free = self.free_places if held is _places else self.cache.pool.free
            # Taking a part of what it needs would only leave that part empty.
            is_fair = left / rich.weight >= level and free + excess >= wanted
        if not is_fair:
            return False
        if not has_unused:
            return self._preempt(victim)
        self._give_up_place(victim)
        return True

    def _share(self, sequence: Sequence, held: Measure) -> float:
        total = self.places if held is _places else self.cache.pool.total
        return total * self._class_of(sequence).share(sequence.request.caller)

    def _note_overtaking(self, sequence: Sequence, heads: list[Sequence]) -> None:
        """Room is gathered from other tenants only for one that holds nothing."""
        for head in heads:
            tenant = self._tenant_of(head)
            if tenant is self._tenant_of(sequence) or not tenant.running:
                self._overtakers.setdefault(head.request, WeakSet()).add(sequence.request)

    def _lent_by(self, sequence: Sequence) -> list[Sequence]:
        """Those that overtook it, but for what other tenants hold within their shares."""
        overtakers, lent = self._overtakers.get(sequence.request, ()), list[Sequence]()
        for tenant in self._class_of(sequence).values() if overtakers else ():
            places = blocks = 0
            for other in sorted(tenant.running, key=attrgetter("rank")):
                places += other.places
                blocks += sum(len(table.blocks) - table.released for table in other.context.tables)
                if (other.request in overtakers and other.context.recomputable) and (
                    tenant is self._tenant_of(sequence)
                    or places > self._share(other, _places)
                    or blocks > self._share(other, self._blocks)
                ):
                    lent.append(other)
        return lent

    def _recall(self, sequence: Sequence) -> bool:
        """Preempt one of those that overtook it, if it would fit without them."""
        lent = self._lent_by(sequence)
        if not lent or self.free_places + _places(lent) < self._places_lacking(sequence):
            return False
        context = sequence.context
        blocks = self.cache.blocks_to_admit(context, NO_PREFIX)
        blocks += self.spare_blocks(context, leaving=_places(lent))
        if self.cache.pool.free + self.cache.blocks_freed_by(s.context for s in lent) < blocks:
            return False
        return self._preempt(max(lent, key=attrgetter("rank")))

    def _preempt(self, victim: Sequence) -> bool:
        if self.steps_in_flight:
            self.must_drain = True
            return False
        tenant = self._tenant_of(victim)
        for sequence in _with_siblings(victim):
            if sequence in tenant.running:
                self._stop(sequence)
                self._take_blocks(sequence)
                sequence.places = 1 if sequence.generated else sequence.places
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
