"""Weighted fair queuing between tenants, on the tokens computed for each."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from headrace.engine.inputs import Caller
from headrace.engine.scheduling.demand import Load
from headrace.engine.scheduling.sequence import Demand, Plan, Sequence

# A tenant that asked for little cannot save up more than this, to spend on a flood later.
_MOST_CREDIT = 4096

_rank = attrgetter("rank")


@dataclass(eq=False)
class Tenant:
    """Holds one key's waiting and running sequences, and how much it has been served."""

    weight: float
    served: float  # tokens, divided by the weight
    waiting: list[Sequence] = field(default_factory=list)  # by rank
    running: dict[Sequence, None] = field(default_factory=dict)
    _demands: dict[Sequence, Demand] = field(default_factory=dict)  # of the waiting
    _queued: dict[int, Load] = field(default_factory=dict)  # their sums, by priority

    def enqueue(self, sequence: Sequence, demand: Demand) -> None:
        insort(self.waiting, sequence, key=_rank)
        self._demands[sequence] = demand
        self._queued.setdefault(sequence.request.caller.priority, Load()).add(demand)

    def dequeue(self, sequence: Sequence) -> None:
        first = bisect_left(self.waiting, sequence.rank, key=_rank)
        del self.waiting[self.waiting.index(sequence, first)]
        priority = sequence.request.caller.priority
        self._queued[priority].add(self._demands.pop(sequence), times=-1)
        if not self._queued[priority].sequences:
            del self._queued[priority]

    def queued(self, priority: float = math.inf) -> Load:
        """Sums the demands that wait ahead of a newcomer of this priority."""
        total = Load()
        for level, load in self._queued.items():
            if level <= priority:
                total.merge(load)
        return total


class Tenants(dict[str, Tenant]):
    """Maps the names of the tenants that have work to their queues."""

    def of(self, sequence: Sequence) -> Tenant:
        return self[sequence.request.caller.tenant]

    def join(self, caller: Caller) -> Tenant:
        if caller.tenant not in self:
            level = min((tenant.served for tenant in self.values()), default=0.0)
            self[caller.tenant] = Tenant(caller.weight, level)
        return self[caller.tenant]

    def weights(self) -> dict[str, float]:
        return {name: tenant.weight for name, tenant in self.items()}

    def running(self) -> list[Sequence]:
        return [sequence for tenant in self.values() for sequence in tenant.running]

    def in_fair_order(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        return sorted(sequences, key=lambda sequence: (self.of(sequence).served, sequence.rank))

    def share(self, caller: Caller) -> float:
        """Returns the caller's fair part of the engine, if every tenant wanted more."""
        others = sum(tenant.weight for name, tenant in self.items() if name != caller.tenant)
        return caller.weight / (caller.weight + others)

    def charge(self, plan: Plan) -> None:
        if len(self) < 2:
            return
        usage = [(sequence, 1.0) for sequence in plan.decodes]
        usage += [(c.sequence, c.end - c.start + c.task_tokens) for c in plan.chunks]
        for sequence, tokens in usage:
            tenant = self.get(sequence.request.caller.tenant)
            if tenant and sequence in tenant.running:  # a step mixes live and background work
                tenant.served += tokens / tenant.weight
        lightest = min(tenant.weight for tenant in self.values())
        floor = max(tenant.served for tenant in self.values()) - _MOST_CREDIT / lightest
        for tenant in self.values():
            tenant.served = max(tenant.served, floor)
