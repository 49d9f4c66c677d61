"""Brings a waiting sequence's blocks back into the prefix cache, where it then finds them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from collections.abc import Sequence as Listed
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from headrace.engine.cache.events import BlockKey, BlockStored
from headrace.engine.cache.prefix_index import CachedPrefix
from headrace.engine.cache.states import STATE_GROUP
from headrace.engine.scheduling.cost import CostModel, Work
from headrace.engine.scheduling.executor import FairExecutor
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Request, Sequence
from headrace.engine.tiers.blocks import BlockSource
from headrace.engine.tiers.device import DeviceCache
from headrace.engine.tiers.plan import RestorePlan, plan_restore
from headrace.engine.tiers.receiver import Peer, Receiver

logger = logging.getLogger("headrace")

_MOST_ATTEMPTS = 3  # for one start: blocks that came back can be evicted again before their use
_LEAST_TIMEOUT = 2.0  # seconds that a restore gets, beyond twice the time to compute its blocks
_THREADS_EACH = 4


@dataclass(eq=False)
class _Restore:
    sequence: Sequence
    plan: RestorePlan
    targets: dict[BlockKey, int]  # as a `BlockIO` numbers them
    slot: int | None  # for its recurrent state
    steps_ahead: int  # those in flight, which may still read what its targets held before
    deadline: float
    copying: Future[None] | None = None
    arrived: list[BlockKey] = field(default_factory=list)
    dropped: bool = False  # nobody waits for it any more, and its blocks will not be published


class Restorer:
    """Implements `PrefixRestorer`. A restore holds its blocks until its thread is done."""

    def __init__(
        self,
        queues: SequenceQueues,
        cost: CostModel,
        device: DeviceCache,
        tiers: Listed[BlockSource],
        receiver: Receiver | None,
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._queues = queues
        self._cache, self._pool = queues.cache, queues.cache.pool
        self._cost = cost
        self._device = device
        self._tiers = tiers  # the quickest first
        self._receiver = receiver
        self._threads = FairExecutor("headrace-restore", _THREADS_EACH)
        self._restores: list[_Restore] = []
        self._keys_in_flight: set[BlockKey] = set()
        self._attempts: WeakKeyDictionary[Request, Counter[tuple[int, int]]] = WeakKeyDictionary()

    @property
    def pending(self) -> bool:
        return bool(self._restores)

    def tokens_saved(self, sequence: Sequence, cached: int) -> int:
        plan = self._plan(sequence, cached // sequence.context.block_size)
        return int(plan.tokens * max(0.0, self._time_saved(plan))) if plan else 0

    def is_coming(
        self, sequence: Sequence, prefix: CachedPrefix, make_room: Callable[[], bool]
    ) -> bool:
        if any(r.sequence is sequence and not r.dropped for r in self._restores):
            return True
        attempts = self._attempts.setdefault(sequence.request, Counter())
        start = sequence.choice, sequence.generated
        plan = self._plan(sequence, prefix.blocks) if attempts[start] < _MOST_ATTEMPTS else None
        sources = set(plan.sources.values()) if plan else set()
        if (peer := self._peer(sequence)) and peer not in sources:
            self._threads.submit_for(sequence.context.tenant, peer.decline())
        if plan is None:
            return False
        if not self._keys_in_flight.isdisjoint(plan.sources):
            return True
        # A worker that was sent a ticket is there to decode, however quickly it could prefill.
        if peer not in sources and self._time_saved(plan) <= 0:
            for source in sources:
                source.meter.decay_estimate()
            return False
        while not self._has_room(sequence, prefix, plan):
            if not make_room():
                return False
        attempts[start] += 1
        return self._begin(sequence, plan)

    def after_step(self) -> None:
        for restore in self._restores:
            restore.steps_ahead -= 1
            if not restore.steps_ahead:
                self._launch(restore)

    def poll(self) -> None:
        """Publish what has arrived, and give up on what is late or no longer wanted."""
        now = time.monotonic()
        for restore in self._restores[:]:
            if restore.copying and restore.copying.done():
                self._end(restore)
            elif restore.sequence.retired:
                self._drop(restore)
            elif now > restore.deadline and not restore.dropped:
                logger.warning("blocks are too slow to come back, and will be computed")
                sequence = restore.sequence
                attempts = self._attempts[sequence.request]
                attempts[sequence.choice, sequence.generated] = _MOST_ATTEMPTS
                self._drop(restore)

    def flush(self, tenant: str) -> None:
        for restore in self._restores:
            if restore.sequence.context.tenant == tenant:
                self._drop(restore)

    def _peer(self, sequence: Sequence) -> Peer | None:
        return self._receiver.peer_of(sequence) if self._receiver else None

    def _plan(self, sequence: Sequence, cached: int) -> RestorePlan | None:
        sources = [*self._tiers, peer] if (peer := self._peer(sequence)) else self._tiers
        return plan_restore(self._cache, self._device, sources, sequence, cached)

    def _compute_seconds(self, plan: RestorePlan) -> float:
        return self._cost.added_seconds(Work().plus(plan.tokens, plan.cached))

    def _time_saved(self, plan: RestorePlan) -> float:
        """Returns the share of the compute time that a restore saves, below 0 if it is slower."""
        seconds = sum(source.meter.seconds for source in plan.sources.values())
        slots = self._queues.batch_slots
        if slots.free < slots.total:  # it also sits out a step
            seconds += self._cost.seconds(Work())
        return 1 - seconds / max(self._compute_seconds(plan), 1e-9)

    def _has_room(self, sequence: Sequence, prefix: CachedPrefix, plan: RestorePlan) -> bool:
        """Says whether both the restore and the sequence's start have room in the cache."""
        cache, context = self._cache, sequence.context

        def wanted() -> int:
            taken = len(plan.positions) + sum(not self._pool.holders(b) for b in plan.present)
            watermark = self._queues.blocks.watermark(context)
            return max(taken, cache.blocks_to_admit(context, prefix)) + watermark

        # Counted afresh, since an idle context that goes may have held some of `present`.
        while (blocks := wanted()) > self._pool.free:
            if not cache.ensure_free(blocks):
                return False
        return True

    def _begin(self, sequence: Sequence, plan: RestorePlan) -> bool:
        states, slot = self._cache.states, None
        if states and plan.state and (slot := states.reserve_snapshot()) is None:
            return False
        self._pool.hold(plan.present)
        targets = {key: self._pool.take() for key in plan.positions}
        if slot is not None:
            targets |= {key: self._device.piece_in(slot, key) for key in plan.state}
        deadline = time.monotonic() + _LEAST_TIMEOUT + 2 * self._compute_seconds(plan)
        restore = _Restore(sequence, plan, targets, slot, self._queues.steps_in_flight, deadline)
        self._restores.append(restore)
        self._keys_in_flight |= targets.keys()
        if not self._cache.blocks_to_copy().isdisjoint(targets.values()):
            self._end(restore)  # their last holder left before its copy on write was made
            return False
        if not restore.steps_ahead:
            self._launch(restore)
        return True

    def _launch(self, restore: _Restore) -> None:
        tenant = restore.sequence.context.tenant
        restore.copying = self._threads.submit_for(tenant, partial(self._copy, restore))
        asyncio.wrap_future(restore.copying).add_done_callback(lambda _: self.on_change())

    def _copy(self, restore: _Restore) -> None:
        """Reads the blocks from their sources into the device's cache, on a thread of its own."""
        by_source: dict[BlockSource, list[BlockKey]] = {}
        for key, source in restore.plan.sources.items():
            by_source.setdefault(source, []).append(key)
        row = self._device.new_row()
        for source, keys in by_source.items():
            began, before = time.monotonic(), len(restore.arrived)
            try:
                for key in source.read(keys, row):
                    if restore.dropped:
                        return
                    self._device.io.import_block(restore.targets[key], row)
                    restore.arrived.append(key)
            except Exception:
                logger.exception("blocks could not be restored from %s", source.meter.name)
            if count := len(restore.arrived) - before:
                source.meter.learn((time.monotonic() - began) / count)
            if count < len(keys):
                source.meter.failures += 1
                return

    def _drop(self, restore: _Restore) -> None:
        if not restore.dropped:
            restore.dropped = True
            self._keys_in_flight.difference_update(restore.targets)

    def _end(self, restore: _Restore) -> None:
        plan, states = restore.plan, self._cache.states
        arrived = set() if restore.dropped or restore.sequence.retired else set(restore.arrived)
        for key in plan.sources:
            if key in arrived:
                plan.sources[key].meter.restored += 1
                if key in plan.positions:
                    self._publish(restore, key)
        if states and restore.slot is not None:
            whole = plan.state[0]._replace(group=STATE_GROUP)
            states.finish_snapshot(restore.slot, whole if arrived.issuperset(plan.state) else None)
        self._drop(restore)
        self._restores.remove(restore)
        self._pool.release([*plan.present, *map(restore.targets.__getitem__, plan.positions)])

    def _publish(self, restore: _Restore, key: BlockKey) -> None:
        position, context = restore.plan.positions[key], restore.sequence.context
        listener = self._cache.prefixes.listener
        if self._pool.publish(restore.targets[key], key) and listener and not key.group:
            start = position * context.block_size
            parent = context.hashes.digests[position - 1] if position else None
            listener(BlockStored(key, parent, context.token_ids(start, start + context.block_size)))
