"""Lets more LoRA adapters than there are slots take turns.

An adapter holds a slot while any of its sequences runs. One that finds none free joins a line.
The holders then take no request that arrived later, so each finishes in time, and the slots go
down the line in order.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from headrace.engine.checkpoints.adapters.adapter import Adapter
from headrace.engine.scheduling.sequence import Sequence


@dataclass
class _Holder:
    """Describes an adapter that has a slot."""

    began: int  # the latest arrival when its turn began; all up to that one are part of the turn
    running: dict[Sequence, None] = field(default_factory=dict)

    def tenants(self) -> set[str]:
        """Returns the tenants that have live work running with this adapter."""
        callers = (sequence.request.caller for sequence in self.running)
        return {caller.tenant for caller in callers if not caller.background}


@dataclass
class _WaitList:
    """Holds the adapters whose sequences wait, and the order in which they asked for a slot."""

    waiting: dict[bytes, dict[Sequence, int]] = field(default_factory=dict)  # with their steps
    claims: dict[bytes, int] = field(default_factory=dict)  # with the latest arrival at the time


class AdapterSlots:
    """Decides which adapters have a slot. It knows them by their digests.

    It is told only of sequences that have an adapter.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._holders: dict[bytes, _Holder] = {}
        self._live, self._background = _WaitList(), _WaitList()
        self._latest = 0  # the order of the latest arrival
        self._loaded: dict[bytes, int] = {}  # slots, the least recently taken first

    @property
    def running(self) -> tuple[bytes, ...]:
        return tuple(self._holders)

    @property
    def waiting(self) -> tuple[bytes, ...]:
        return tuple(self._live.waiting)

    def note_queued(self, sequence: Sequence, steps: int) -> None:
        self._latest = max(self._latest, sequence.request.order)
        self._line(sequence).waiting.setdefault(_digest(sequence), {})[sequence] = steps

    def note_dequeued(self, sequence: Sequence) -> None:
        line, digest = self._line(sequence), _digest(sequence)
        del line.waiting[digest][sequence]
        if not line.waiting[digest]:
            del line.waiting[digest]
            line.claims.pop(digest, None)

    def note_started(self, sequence: Sequence) -> None:
        digest = _digest(sequence)
        self._holders.setdefault(digest, _Holder(self._latest)).running[sequence] = None
        for line in (self._live, self._background):
            line.claims.pop(digest, None)

    def note_stopped(self, sequence: Sequence) -> None:
        digest = _digest(sequence)
        del self._holders[digest].running[sequence]
        if not self._holders[digest].running:
            del self._holders[digest]

    def claim(self, sequence: Sequence) -> bool:
        """Says whether the sequence may start now. If not, its adapter may join the line."""
        line, digest = self._line(sequence), _digest(sequence)
        if line is self._background and self._live.claims:
            return False
        free = self.slots - len(self._holders)
        if holder := self._holders.get(digest):
            closed_at = next(islice(line.claims.values(), free, None), self._latest)
            return sequence.request.order <= max(closed_at, holder.began)
        if len(line.claims) >= free:
            line.claims.setdefault(digest, self._latest)
        return len(line.claims) < free or digest in islice(line.claims, free)

    def lacks_slot(self, sequence: Sequence) -> bool:
        return _digest(sequence) not in self._holders

    def victims_for(self, sequence: Sequence) -> list[Sequence]:
        """Lists the sequences to preempt at once, so that this one's adapter gets their slot.

        That is a slot with only background work, or one of a tenant that has two more than this
        one's, and so cannot take it back.
        """
        caller = sequence.request.caller
        if caller.background:
            return []
        users = [(holder.tenants(), holder) for holder in self._holders.values()]
        own = sum(caller.tenant in tenants for tenants, _ in users)
        alone = Counter(name for tenants, _ in users if len(tenants) == 1 for name in tenants)
        over_share = {name for name, count in alone.most_common(1) if count >= own + 2}
        owed = [(len(tenants), holder) for tenants, holder in users if tenants <= over_share]
        if not owed:
            return []
        _, holder = min(owed, key=lambda pair: (pair[0], len(pair[1].running)))
        return list(holder.running)

    def put_first(self, sequence: Sequence) -> None:
        """Moves the sequence's adapter, which has joined the line, to its front."""
        digest, claims = _digest(sequence), self._live.claims
        self._live.claims = {digest: claims[digest]} | claims

    def steps_until_turn(
        self, sequence: Sequence, steps_left: Callable[[Sequence], int], batch_slots: int
    ) -> int:
        """Predicts the steps until a new live sequence's adapter has a slot.

        It plays the line forward, with each turn as long as its sequences.
        """
        own, line, holders = _digest(sequence), self._live, self._holders
        ahead = [d for d in dict.fromkeys([*line.claims, *line.waiting]) if d not in holders]
        if len({*holders, *ahead, own}) <= self.slots:
            return 0
        if own not in holders and self.victims_for(sequence):
            return 0

        def length(steps: Iterable[int]) -> int:
            listed = [0, *steps]
            return max(max(listed), sum(listed) // batch_slots)

        ends = [(0, b"")] * (self.slots - len(holders))
        for digest, holder in holders.items():
            live = (each for each in holder.running if not each.request.caller.background)
            ends.append((length(map(steps_left, live)), digest))
        heapq.heapify(ends)
        now = 0
        for digest in ahead:  # which grows as holders finish with requests held back
            now, leaving = heapq.heappop(ends)
            if digest == own:
                return now
            if leaving in holders and leaving in line.waiting and leaving not in ahead:
                ahead.append(leaving)
            heapq.heappush(ends, (now + length(line.waiting[digest].values()), digest))
        still_holds = any(digest == own for _, digest in ends)
        return now if still_holds else ends[0][0]

    def slot_for(self, adapter: Adapter) -> tuple[int, Adapter | None]:
        """Returns a running adapter's slot, with the adapter if the runner has yet to load it."""
        loaded = self._loaded
        if adapter.digest in loaded:
            slot = loaded[adapter.digest] = loaded.pop(adapter.digest)
            return slot, None
        slot = len(loaded)
        if slot == self.slots:
            slot = loaded.pop(next(digest for digest in loaded if digest not in self._holders))
        loaded[adapter.digest] = slot
        return slot, adapter

    def _line(self, sequence: Sequence) -> _WaitList:
        return self._background if sequence.request.caller.background else self._live


def _digest(sequence: Sequence) -> bytes:
    assert sequence.request.adapter is not None
    return sequence.request.adapter.digest
