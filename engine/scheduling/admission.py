"""Accepts a request only if its first token can come in time, and says when to try again."""

import heapq
import math
import random
import time
from bisect import bisect_left
from collections import defaultdict

from headrace.engine.errors import OverloadedError
from headrace.engine.inputs import Caller
from headrace.engine.scheduling.cost import Work
from headrace.engine.scheduling.fairness import Tenant
from headrace.engine.scheduling.scheduler import Scheduler, step_allowance
from headrace.engine.scheduling.sequence import Demand, Sequence

_MARGIN = 1.1  # a late refusal is worse than an early one, so predictions must clear by this
_LONGEST_HINT = 60.0  # seconds; the OpenAI SDK does not retry after much longer hints
_RETRY_SPACING = 1.15  # retries are invited a little slower than they can be served


_SMALLEST = Demand(0.0, 1, 1, 1)


class Admission:
    def __init__(self, scheduler: Scheduler, max_wait: float, max_queued: int) -> None:
        self.step_ends_at = 0.0  # predicted, for the step in flight
        self._seating = scheduler.seating
        self._cost = scheduler.cost
        self._max_wait = max_wait
        self._capacity = self._seating.slots + max_queued
        self._typical_output = 128.0  # tokens, of sequences that were free to stop
        self._typical_service = 0.0  # seconds of engine time that a request takes
        self._retries_booked_until: dict[str, float] = defaultdict(float)

    def wait_limit(self, caller: Caller) -> float:
        return self._max_wait if caller.max_wait is None else min(caller.max_wait, self._max_wait)

    def check(self, caller: Caller, sequences: list[Sequence]) -> float:
        """Seconds to the first token, or a refusal. With no sequences, for the least request."""
        for sequence in sequences:
            sequence.expected_hits = self._expected_hits(sequence)
        demands = [self._demand(sequence) for sequence in sequences]
        if demands:
            service = sum(map(self._service_seconds, demands))
            weight = 0.2 if self._typical_service else 1.0
            self._typical_service += weight * (service - self._typical_service)
        idle = not self._seating.tenants
        if not idle and self._is_full(caller, sum(s.request.width for s in sequences) or 1):
            raise self.refusal(caller, "queue_full", "the queue is full")
        wait = self._predict(caller, demands[0] if demands else _SMALLEST)
        limit = self.wait_limit(caller)
        if not idle and wait * _MARGIN > limit:
            cause = f"the first token would take about {wait:.2f} s, and the limit is {limit:g} s"
            raise self.refusal(caller, "predicted_wait", cause, wait * _MARGIN - limit)
        return wait

    def refusal(
        self, caller: Caller, reason: str, cause: str, excess: float = 0.0
    ) -> OverloadedError:
        """Each refusal books the next free turn, so that retries come back as room appears."""
        now, booked = time.monotonic(), self._retries_booked_until
        turn = _RETRY_SPACING * self._typical_service / self._seating.tenants.share(caller)
        delay = min(max(booked[caller.tenant] - now, excess) + turn, _LONGEST_HINT)
        booked[caller.tenant] = now + delay
        delay += random.uniform(0.05, 0.1 + min(delay, 2.0) / 4)
        return OverloadedError(f"The server is overloaded: {cause}.", reason, delay)

    def note_finished(self, sequence: Sequence) -> None:
        if sequence.request.may_stop_early and sequence.generated:
            self._typical_output += 0.1 * (sequence.generated - self._typical_output)

    def _is_full(self, caller: Caller, arriving: int) -> bool:
        """A tenant within its share of the queue gets in even when others have filled it."""
        tenants = self._seating.tenants
        present = {name: _count_sequences(tenant) for name, tenant in tenants.items()}
        if sum(present.values()) + arriving <= self._capacity:
            return False
        return present.get(caller.tenant, 0) + arriving > self._capacity * tenants.share(caller)

    def _predict(self, caller: Caller, arriving: Demand) -> float:
        """Play the tenant's queue forward, within what other tenants leave it or owe it."""
        seating, share = self._seating, self._seating.tenants.share(caller)
        own = seating.tenants.get(caller.tenant) or Tenant(caller.weight, 0.0)
        others = [
            self._demand(sequence)
            for tenant in seating.tenants.values()
            if tenant is not own
            for sequence in (*tenant.running, *tenant.waiting[: seating.slots])
        ]
        running = [self._demand(sequence) for sequence in own.running]
        ahead = [
            sequence.queued_demand or self._queued_demand(sequence)
            for sequence in own.waiting
            if sequence.request.caller.priority <= caller.priority
        ]
        slots = max(seating.slots * share, seating.slots - sum(d.slots for d in others))
        blocks = max(seating.pool.total * share, seating.pool.total - sum(d.blocks for d in others))
        steps_to_seat = _steps_until_seated(running, [*ahead, arriving], slots, blocks)

        prefill = sum(demand.prefill_seconds for demand in (*running, *ahead, arriving))
        prefill += min(sum(d.prefill_seconds for d in others), prefill * (1 - share) / share)
        step = self._decode_seconds(sum(d.slots for d in (*others, *running, *ahead)))
        room = step_allowance(step) - step
        own_steps = math.ceil(arriving.prefill_seconds / room)
        steps = max(steps_to_seat + own_steps, math.ceil(prefill / room), 1)
        return max(0.0, self.step_ends_at - time.monotonic()) + prefill + steps * step

    def _decode_seconds(self, sequences: int) -> float:
        """Of a step in which so many decode, with contexts like those now running."""
        lengths = [len(s.context.tokens) for s in self._seating.tenants.running()]
        count = min(sequences, self._seating.slots)
        keys = count * sum(lengths) // max(len(lengths), 1)
        return self._cost.seconds(Work(count, count, keys, keys))

    def _service_seconds(self, demand: Demand) -> float:
        slots = self._seating.slots
        decode = demand.steps * demand.slots * self._decode_seconds(slots) / slots
        return demand.prefill_seconds + decode

    def _queued_demand(self, sequence: Sequence) -> Demand:
        sequence.queued_demand = self._demand(sequence)
        return sequence.queued_demand

    def _demand(self, sequence: Sequence) -> Demand:
        request, context, pool = sequence.request, sequence.context, self._seating.pool
        steps = request.max_tokens - sequence.generated
        if request.may_stop_early:
            typical = self._typical_output
            steps = min(steps, int(max(typical - sequence.generated, typical / 2)) + 1)
        blocks = pool.blocks_for(len(context.tokens) - sequence.expected_hits)
        blocks += sequence.slots * pool.blocks_for(steps // 2)
        if context.window:
            blocks = min(blocks, context.reserved_blocks)
        if sequence.decoding:
            return Demand(0.0, steps, sequence.slots, blocks)
        start = max(sequence.scheduled, sequence.expected_hits)
        tiles = (job for job in request.tiles if job.tile.start + job.tile.length > start)
        work = Work(tile_slices=sum(job.slices_left for job in tiles)).plus(
            len(context.tokens) - start, start, request.prompt_length - request.scored
        )
        if context.window:
            work = work._replace(pairs=min(work.pairs, work.tokens * context.window))
        return Demand(self._cost.added_seconds(work), steps, sequence.slots, blocks)

    def _expected_hits(self, sequence: Sequence) -> int:
        """Tokens that are cached now, or that an earlier request will have cached by then."""
        context = sequence.context
        if context.blocks:
            return 0
        hits, digests = len(context.cached_prefix()), context.prefix_digests()
        tenant = self._seating.tenants.get(context.tenant)
        for other in (*tenant.running, *tenant.waiting[-self._seating.slots :]) if tenant else ():
            if hits < len(digests) and other.context.will_publish(hits, digests[hits]):
                hits = _first_not_published(other, digests, hits)
        return hits * context.pool.block_size


def _first_not_published(other: Sequence, digests: list[bytes], start: int) -> int:
    def differs(index: int) -> bool:
        return not other.context.will_publish(index, digests[index])

    return bisect_left(range(len(digests)), True, lo=start, key=differs)


def _count_sequences(tenant: Tenant) -> int:
    """A prompt that has not forked yet counts as all that it will become."""
    return sum(1 if s.generated else s.request.width for s in (*tenant.running, *tenant.waiting))


def _steps_until_seated(
    running: list[Demand], queue: list[Demand], slots: float, blocks: float
) -> int:
    """For the last of `queue`."""
    leaving = [(demand.steps, demand.slots, demand.blocks) for demand in running]
    heapq.heapify(leaving)
    slots -= sum(demand.slots for demand in running)
    blocks -= sum(demand.blocks for demand in running)
    now = 0
    for demand in queue:
        while leaving and (slots < demand.slots or blocks < demand.blocks):
            now, freed_slots, freed_blocks = heapq.heappop(leaving)
            slots, blocks = slots + freed_slots, blocks + freed_blocks
        slots, blocks = slots - demand.slots, blocks - demand.blocks
        heapq.heappush(leaving, (now + demand.steps, demand.slots, demand.blocks))
    return now
