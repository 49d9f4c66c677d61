"""Which sequences wait and which run. `starter.py` and `preemption.py` decide when they move."""

from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.cache.prefix_index import CachedPrefix
from headrace.engine.scheduling.adapters import AdapterSlots
from headrace.engine.scheduling.demand import DemandEstimator
from headrace.engine.scheduling.fairness import Tenant, Tenants
from headrace.engine.scheduling.images import EncoderCache
from headrace.engine.scheduling.resources import BatchSlots, CacheBlocks, Resource
from headrace.engine.scheduling.restoring import PrefixRestorer
from headrace.engine.scheduling.sequence import Sequence


class SequenceQueues:
    """Moves sequences between waiting, running and retired, and keeps every count in step."""

    def __init__(
        self,
        cache: KVCacheManager,
        estimator: DemandEstimator,
        max_num_seqs: int,
        lora_slots: int = 0,
    ) -> None:
        self.cache = cache
        self.estimator = estimator
        self.batch_slots = BatchSlots(max_num_seqs, self.is_running)
        self.blocks = CacheBlocks(cache, self.batch_slots)
        self.adapters = AdapterSlots(lora_slots)
        self.encoder_cache = EncoderCache()
        self.tenants = Tenants()  # with live work
        self.background = Tenants()  # with work that gives way to all of theirs
        self.restorer: PrefixRestorer | None = None
        self.steps_in_flight = 0
        self.version = 0  # changes whenever the running sequences may have
        self.vacated_rows: list[int] = []  # that the runner has not heard of

    def peers_of(self, sequence: Sequence) -> Tenants:
        """Returns the tenants that the sequence competes with: the live or the background ones."""
        return self.background if sequence.request.caller.background else self.tenants

    def tenant_of(self, sequence: Sequence) -> Tenant:
        return self.peers_of(sequence).of(sequence)

    def is_running(self, sequence: Sequence) -> bool:
        return sequence in self.tenant_of(sequence).running

    def fair_share(self, sequence: Sequence, resource: Resource) -> float:
        """Returns how many units of the resource are due to the sequence's tenant."""
        return resource.total * self.peers_of(sequence).share(sequence.request.caller)

    def add(self, sequence: Sequence) -> None:
        self._join_request(sequence)
        self.cache.prefixes.promise(sequence.context)
        self._enqueue(sequence, self.peers_of(sequence).join(sequence.request.caller))

    def admit(self, sequence: Sequence, prefix: CachedPrefix, watermark: int) -> bool:
        """Starts a waiting sequence from `prefix`, if that leaves `watermark` blocks free."""
        if not self.cache.admit(sequence.context, prefix, watermark):
            return False
        if sequence.request.cached_tokens is None:
            sequence.request.cached_tokens = sequence.context.computed
        self._dequeue(sequence)
        self.batch_slots.assign(sequence)
        self._start(sequence)
        return True

    def fork(self, parent: Sequence, choice: int) -> Sequence:
        """Makes a sibling that shares the parent's blocks.

        If the batch has no free slot, the sibling waits, and later finds them in the prefix cache.
        """
        self.batch_slots.take_back(parent, parent.batch_slots - 1)
        child = Sequence(
            parent.request,
            self.cache.fork(parent.context),
            choice,
            generated=parent.generated,
            last_token_at=parent.last_token_at,
        )
        if self.batch_slots.free > 0 and self.cache.fork_state(parent.context, child.context):
            self._join_request(child)
            self._start(child)
        else:
            self.cache.release(child.context)
            self.add(child)
        return child

    def requeue(self, sequence: Sequence) -> None:
        """Sends a running sequence back to wait, without its blocks. No step may be in flight."""
        self._stop(sequence)
        self.blocks.take_back(sequence)
        sequence.batch_slots = 1 if sequence.generated else sequence.batch_slots
        self._enqueue(sequence, self.tenant_of(sequence))

    def retire(self, sequence: Sequence) -> None:
        """Ends a sequence, whether it finished, failed or was aborted.

        Its blocks are freed once no step in flight uses them.
        """
        sequence.retired = True
        del sequence.request.sequences[sequence]
        if sequence.request.images:
            sequence.request.images.release()
        tenant = self.tenant_of(sequence)
        if sequence in tenant.running:
            self._stop(sequence)
        else:
            self._dequeue(sequence)
        if not tenant.running and not tenant.waiting:
            del self.peers_of(sequence)[sequence.request.caller.tenant]
        if not sequence.in_flight:
            self.cache.finish(sequence.context)
        elif self.cache.states and not sequence.context.owner:
            self.cache.states.free_slot(sequence.context)

    def _join_request(self, sequence: Sequence) -> None:
        sequence.request.sequences[sequence] = None
        if sequence.request.images:
            sequence.request.images.hold()

    def _enqueue(self, sequence: Sequence, tenant: Tenant) -> None:
        sequence.scheduled = sequence.context.computed
        tenant.enqueue(sequence, demand := self.estimator.estimate(sequence))
        if sequence.request.adapter:
            self.adapters.note_queued(sequence, demand.steps)

    def _dequeue(self, sequence: Sequence) -> None:
        self.tenant_of(sequence).dequeue(sequence)
        if sequence.request.adapter:
            self.adapters.note_dequeued(sequence)

    def _start(self, sequence: Sequence) -> None:
        sequence.scheduled = sequence.context.computed
        self.tenant_of(sequence).running[sequence] = None
        if sequence.request.adapter:
            self.adapters.note_started(sequence)
        self.batch_slots.free -= sequence.batch_slots
        self.version += 1

    def _stop(self, sequence: Sequence) -> None:
        del self.tenant_of(sequence).running[sequence]
        if sequence.request.adapter:
            self.adapters.note_stopped(sequence)
        self.batch_slots.free += sequence.batch_slots
        self.version += 1
        if sequence.row is not None:
            self.vacated_rows.append(sequence.row)
            sequence.row = None
