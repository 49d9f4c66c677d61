"""Accepts a request only if its first token can come in time, and says when to try again.

Its cost does not grow with the queue: it reads the queue's running totals, and looks at the
running sequences once a step.
"""

import math
import random
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.engine.errors import OverloadedError
from headrace.engine.inputs import Caller
from headrace.engine.scheduling.cost import Work
from headrace.engine.scheduling.demand import Load
from headrace.engine.scheduling.scheduler import Scheduler
from headrace.engine.scheduling.sequence import Demand, Sequence
from headrace.engine.scheduling.turns import Outlook, Turns
from headrace.engine.scheduling.waits import FLOOD, LONGEST_HINT, MARGIN, time_left

_RETRY_SPACING = 1.15  # retries are invited a little slower than they can be served
_SMALLEST = Demand(0.0, 1, 1, 1)


@dataclass(frozen=True)
class _Running:
    """Holds the running sequences' demands, in the order in which they should finish."""

    load: Load
    steps: NDArray[np.float64]
    batch_slots: NDArray[np.float64]
    blocks: NDArray[np.float64]

    @classmethod
    def of(cls, demands: list[Demand]) -> "_Running":
        table = np.array(demands, np.float64).reshape(-1, len(Demand._fields))
        seconds, steps, slots, blocks, sequences = table[table[:, 1].argsort()].T
        load = Load(seconds.sum(), int(slots.sum()), int(blocks.sum()), int(sequences.sum()))
        return cls(load, steps, slots, blocks)


_NONE_RUNNING = _Running.of([])


class Admission:
    def __init__(
        self, scheduler: Scheduler, max_wait: float, max_queued: int, turns: Turns | None = None
    ) -> None:
        self.step_ends_at = 0.0  # predicted, for the step in flight
        self._scheduler = scheduler
        self._queues = scheduler.queues
        self._turns = turns
        self._max_wait = max_wait
        self._max_queued = max_queued
        self._capacity = self._queues.batch_slots.total + max_queued
        self._typical_service = 0.0  # seconds of engine time that a request takes
        self._retries_booked_until: dict[str, float] = defaultdict(float)
        self._summarized = -1  # the version of the queues that the next two describe
        self._running: dict[str, _Running] = {}
        self._mean_keys = 0

    def wait_limit(self, caller: Caller) -> float:
        """Returns the seconds that a request which arrives now may wait for its first token."""
        return self._wait_limit(caller, self._outlook(caller))

    def check(self, caller: Caller, sequences: list[Sequence]) -> float:
        """Predicts the seconds to a request's first token, or raises its refusal.

        With no sequences, it does so for the smallest request that there can be.
        """
        if caller.background:
            return 0.0
        self._summarize_running()
        for sequence in sequences:
            sequence.expected_hits = self._queues.cache.prefixes.expected_hits(sequence.context)
            if restorer := self._queues.restorer:
                sequence.expected_hits += restorer.tokens_saved(sequence, sequence.expected_hits)
        demands = [self._queues.estimator.estimate(sequence) for sequence in sequences]
        if demands:
            service = sum(map(self._service_seconds, demands))
            weight = 0.2 if self._typical_service else 1.0
            self._typical_service += weight * (service - self._typical_service)
        idle = not self._queues.tenants
        if not idle and self._is_full(caller, sum(demand.sequences for demand in demands) or 1):
            raise self.refusal(caller, "queue_full", "the queue is full")
        if sequences:
            first = sequences[0]
            demand = demands[0]._replace(batch_slots=first.min_batch_slots)
            wait = self._predict(
                caller, demand, max(self._steps_past_share(first), self._steps_to_slot(first))
            )
        else:
            wait = self._predict(caller, _SMALLEST, 0)
        outlook = self._outlook(caller)
        limit = self._wait_limit(caller, outlook)
        wait, left = outlook.delay + wait / outlook.share, time_left(caller, limit)
        if (outlook.tenants or not idle) and wait * MARGIN > left:
            total = wait + limit - left
            cause = f"the first token would take about {total:.2f} s, and the limit is {limit:g} s"
            raise self.refusal(caller, "predicted_wait", cause, max(0.0, wait * MARGIN - limit))
        return wait

    def refusal(
        self, caller: Caller, reason: str, cause: str, excess: float = 0.0
    ) -> OverloadedError:
        """Each refusal books the next free turn, so that retries come back as room appears."""
        now, booked = time.monotonic(), self._retries_booked_until
        share = self._queues.tenants.share(caller) * self._outlook(caller).share
        turn = _RETRY_SPACING * self._typical_service / share
        delay = min(max(booked[caller.tenant] - now, excess) + turn, LONGEST_HINT)
        booked[caller.tenant] = now + delay
        delay += random.uniform(0.05, 0.1 + min(delay, 2.0) / 4)
        return OverloadedError(f"The server is overloaded: {cause}.", reason, delay)

    def _wait_limit(self, caller: Caller, outlook: Outlook) -> float:
        """A request that waits only for a few of its own tenant's would gain nothing by a refusal.

        That is one user on a slow machine, and no overload. So only the caller's own limit holds.
        """
        own_limit = math.inf if caller.max_wait is None else caller.max_wait
        tenants = self._queues.tenants
        if tenants.keys() | outlook.tenants == {caller.tenant}:
            self._summarize_running()
            if not tenants or self._load_of(caller.tenant).sequences < FLOOD:
                return own_limit
        return min(own_limit, self._max_wait)

    def _outlook(self, caller: Caller) -> Outlook:
        turns = self._turns
        return turns.outlook(caller, self._queues.tenants.weights()) if turns else Outlook()

    def _summarize_running(self) -> None:
        queues = self._queues
        if self._summarized != queues.version:
            self._summarized = queues.version
            self._running = {
                name: _Running.of([queues.estimator.estimate(s) for s in tenant.running])
                for name, tenant in queues.tenants.items()
            }
            keys = [len(sequence.context.tokens) for sequence in queues.tenants.running()]
            self._mean_keys = sum(keys) // max(len(keys), 1)

    def _load_of(self, name: str) -> Load:
        """Sums all that a tenant has running and waiting."""
        load = self._queues.tenants[name].queued()
        load.merge(self._running.get(name, _NONE_RUNNING).load)
        return load

    def _is_full(self, caller: Caller, arriving: int) -> bool:
        """Says whether the queue has no room for `arriving` more sequences of this caller.

        A tenant within its share gets in even when others have filled the queue. A request that is
        larger than all that its tenant may have counts as that share, or it would never get in.
        """
        tenants = self._queues.tenants
        present = {name: self._load_of(name).sequences for name in tenants}
        if sum(present.values()) + arriving <= self._capacity:
            return False
        share = tenants.share(caller)
        if arriving > self._capacity * share:
            arriving = max(1, int(self._max_queued * share))
        return present.get(caller.tenant, 0) + arriving > self._capacity * share

    def _steps_past_share(self, sequence: Sequence) -> int:
        """Predicts the steps until a sequence that needs more than its share has room to start."""
        queues, context, caller = self._queues, sequence.context, sequence.request.caller
        if not queues.tenants.keys() - {caller.tenant}:
            return 0
        cache, share = queues.cache, queues.tenants.share(caller)
        blocks = cache.blocks_to_admit(context, cache.prefixes.find(context))
        blocks += queues.blocks.watermark(context)
        steps = 0
        for resource, wanted, total in (
            ("batch_slots", sequence.min_batch_slots, queues.batch_slots.total),
            ("blocks", blocks, cache.pool.total),
        ):
            if wanted > total * share:
                # One that needs most of the engine waits for the last stream, which may run long.
                running = self._all_running(to_the_end=wanted > max(1, total / 2))
                holdings = getattr(running, resource)
                steps = max(steps, _steps_until_room(total, running.steps, holdings, 0, 0, wanted))
        return steps

    def _steps_to_slot(self, sequence: Sequence) -> int:
        """Predicts the steps until the sequence's adapter has a slot."""
        if not sequence.request.adapter:
            return 0
        queues = self._queues
        return queues.adapters.steps_until_turn(
            sequence, lambda each: queues.estimator.estimate(each).steps, queues.batch_slots.total
        )

    def _all_running(self, *, to_the_end: bool) -> _Running:
        """Gathers every tenant's running sequences. With `to_the_end`, none stops early."""
        demands = []
        for sequence in self._queues.tenants.running():
            demand = self._queues.estimator.estimate(sequence)
            steps = sequence.request.max_tokens - sequence.generated if to_the_end else demand.steps
            # A cached prefix costs no time, but its blocks are held all the same.
            held = self._queues.cache.peak_blocks(sequence.context, sequence.context.length)
            demands.append(demand._replace(steps=steps, blocks=max(held, demand.blocks)))
        return _Running.of(demands)

    def _predict(self, caller: Caller, arriving: Demand, least_steps: int) -> float:
        """Play the tenant's queue forward, within what other tenants leave it or owe it."""
        queues, share = self._queues, self._queues.tenants.share(caller)
        own, others = queues.tenants.get(caller.tenant), Load()
        for name in queues.tenants.keys() - {caller.tenant}:
            others.merge(self._load_of(name))
        running = self._running.get(caller.tenant, _NONE_RUNNING)
        ahead = own.queued(caller.priority) if own else Load()

        total_slots, total_blocks = queues.batch_slots.total, queues.blocks.total
        slots = max(total_slots * share, total_slots - others.batch_slots)
        blocks = max(total_blocks * share, total_blocks - others.blocks)
        steps_to_start = max(
            least_steps,
            _steps_until_room(
                slots,
                running.steps,
                running.batch_slots,
                ahead.batch_slots,
                ahead.slot_steps,
                arriving.batch_slots,
            ),
            _steps_until_room(
                blocks,
                running.steps,
                running.blocks,
                ahead.blocks,
                ahead.block_steps,
                arriving.blocks,
            ),
        )

        prefill = running.load.prefill_seconds + ahead.prefill_seconds + arriving.prefill_seconds
        prefill += min(others.prefill_seconds, prefill * (1 - share) / share)
        decoding = others.batch_slots + running.load.batch_slots + ahead.batch_slots
        step = self._decode_seconds(decoding)
        room = self._scheduler.step_allowance(step) - step
        own_steps = math.ceil(arriving.prefill_seconds / room)
        steps = max(steps_to_start + own_steps, math.ceil(prefill / room), 1)
        return float(max(0.0, self.step_ends_at - time.monotonic()) + prefill + steps * step)

    def _decode_seconds(self, sequences: int) -> float:
        """Predicts a step in which so many sequences decode, with contexts like those running."""
        count = min(sequences, self._queues.batch_slots.total)
        keys = count * self._mean_keys
        return self._scheduler.cost.seconds(Work(count, count, keys, keys))

    def _service_seconds(self, demand: Demand) -> float:
        slots = self._queues.batch_slots.total
        decode = demand.steps * demand.batch_slots * self._decode_seconds(slots) / slots
        return demand.prefill_seconds + decode


def _steps_until_room(
    capacity: float,
    finishes: NDArray[np.float64],  # [running] the steps until each ends, ascending
    holdings: NDArray[np.float64],  # [running] the units that each holds
    queued: int,
    queued_unit_steps: int,
    wanted: float,
) -> int:
    """Predicts the steps until `wanted` units are free, once the queue ahead has had `queued`.

    A unit comes free when its holder ends, and then again each time that a queued sequence of the
    mean length has used it.
    """
    wanted, free = min(wanted, capacity), capacity - holdings.sum()
    if free >= queued + wanted:
        return 0
    times = np.concatenate([[0], finishes])
    freed = np.maximum(free + np.concatenate([[0], holdings.cumsum()]), 0)  # by each time
    earliest = int(times[min(int(freed.searchsorted(wanted)), len(times) - 1)])
    if not queued:
        return earliest
    period, needed = max(1.0, queued_unit_steps / queued), queued + wanted - 1e-6
    units = freed.copy()
    units[1:] -= freed[:-1]
    # Each group of units comes free once in every round of `period` steps, from its first on.
    first_rounds, offsets = np.divmod(times, period)
    rounds = (needed + (units * first_rounds).cumsum()) / np.maximum(freed, 1e-9)
    last_round = math.ceil(rounds.min()) - 1
    needed -= units @ np.maximum(last_round - first_rounds, 0)
    order = offsets.argsort()
    in_last_round = (units * (first_rounds <= last_round))[order].cumsum()
    last = order[min(int(in_last_round.searchsorted(needed)), len(order) - 1)]
    return max(earliest, math.ceil(last_round * period + offsets[last]))
