"""The engine behind its client interface: it takes commands and notices, and sends updates."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.engine.cache.events import CacheEvent
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.core import messages
from headrace.engine.core.adapter_startup import plan_adapters
from headrace.engine.core.adapters import AdapterRegistry
from headrace.engine.core.input_processor import InputProcessor
from headrace.engine.core.loop import EngineLoop
from headrace.engine.core.output_processor import OutputProcessor
from headrace.engine.core.ranks.leader import start_ranks
from headrace.engine.core.sessions import SessionManager
from headrace.engine.core.startup import Runtime, start_runtime
from headrace.engine.decoding.speculation import Speculator
from headrace.engine.errors import AbortedError, StartupError
from headrace.engine.info import Stats
from headrace.engine.models.base import Model
from headrace.engine.options import EngineOptions
from headrace.engine.scheduling.admission import Admission
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.scheduling.demand import DemandEstimator
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.scheduler import Scheduler
from headrace.engine.scheduling.turns import Turns

if TYPE_CHECKING:
    from headrace.engine.tiers.manager import TierManager


class EngineCore:
    """Loads the model, builds the engine's parts, and routes commands and notices to them.

    `model` takes the place of the one that the options name, and `cost` of a measured one.
    `on_loaded` gets the tokenizer's folder once the weights are in, while the start goes on.
    With `turns`, it shares its device with other engines.
    """

    def __init__(
        self,
        options: EngineOptions,
        model: Model | None = None,
        cost: CostModel | None = None,
        on_loaded: Callable[[Path], None] | None = None,
        turns: Turns | None = None,
    ) -> None:
        plan = plan_adapters(options, is_loaded=model is not None)
        options = plan.options
        # Loading runs on the worker too: each thread that runs kernels gets its own OpenMP pool.
        worker = ThreadPoolExecutor(1, "headrace-worker")
        start = start_ranks if options.tensor_parallel_size > 1 else start_runtime
        try:
            runtime = worker.submit(start, options, model, on_loaded).result()
        except MemoryError as error:
            raise StartupError("not enough memory to load the model") from error
        try:
            self.adapters = worker.submit(AdapterRegistry, plan, runtime.runner.model).result()
        except StartupError:
            runtime.runner.close()
            raise
        self.description = replace(
            runtime.description,
            lora_slots=plan.slots,
            adapters=tuple(self.adapters.at_start),
        )
        self.tokenizer = runtime.tokenizer
        self.runner = runtime.runner
        info, limits, cost = self.description.info, self.description.limits, cost or runtime.cost

        self.cache = KVCacheManager(info, limits, runtime.layout)
        self.queues = SequenceQueues(
            self.cache, DemandEstimator(self.cache, cost), limits.max_num_seqs, plan.slots
        )
        drafter = runtime.drafter
        self.speculator = Speculator(cost, drafter, limits.most_drafts) if drafter else None
        self.scheduler = Scheduler(
            self.queues,
            cost,
            limits.max_num_batched_tokens,
            max_stall=options.max_stall,
            whole_prompts=not info.generates,
            propose_drafts=self.speculator.propose if self.speculator else None,
            draft_reach=drafter.reach if drafter else 0,
        )
        self.admission = Admission(
            self.scheduler, options.max_wait, options.max_queued_requests, turns
        )
        try:
            self.tiers = self._start_tiers(options, runtime, cost) if options.moves_blocks else None
        except StartupError:
            runtime.runner.close()
            raise
        self.outputs = OutputProcessor(self.queues, self.speculator)
        self.loop = EngineLoop(
            self.scheduler,
            self.admission,
            self.outputs,
            self.runner,
            worker,
            options.step_timeout,
            self.tiers,
            turns,
        )
        self.inputs = InputProcessor(info, self.tokenizer, self.loop, self.adapters)
        self.sessions = SessionManager(self.description, options, self.cache, self.inputs)

    async def execute(self, command: messages.Command[Any]) -> Any:
        match command:
            case messages.Submit():
                await self.inputs.submit(command)
            case messages.CheckCapacity(caller):
                if self.queues.tenants:
                    self.admission.check(caller, [])
            case messages.WaitIdle():
                await self.loop.idle()
                if self.tiers:
                    await self.tiers.written()
            case messages.WaitFlushed(tenant):
                if self.tiers:
                    await self.tiers.flushed(tenant)
            case messages.OfferBlocks(tenant, prompt):
                sender = self.tiers and self.tiers.sender
                digest = served.digest if (served := self.adapters.find(None)) else b""
                return sender.offer(tenant, prompt, digest) if sender else ""
            case messages.LoadAdapter():
                return await self.adapters.load(command)
            case messages.UnloadAdapter(name):
                self.adapters.unload(name)
            case messages.PrepareGrammars():
                self.inputs.constraints.prepare()
            case _:
                return await self.sessions.execute(command)
        return None

    def notify(self, notice: messages.Notice) -> None:
        match notice:
            case messages.Abort(generation_id):
                if generation := self.outputs.generations.get(generation_id):
                    self.outputs.stop(generation, AbortedError("the request was aborted"))
            case messages.FlushCache(tenant):
                self.cache.flush(tenant)
                if self.tiers:
                    self.tiers.flush(tenant)
            case messages.WatchCache(wanted):
                self.cache.prefixes.listener = self._on_cache_event if wanted else None
            case messages.Close():
                if self.tiers:  # first, since its last writes need the runner
                    self.tiers.close()
                self.loop.close()
        self.outputs.flush()

    def stats(self) -> Stats:
        tenants, pool, speculator = self.queues.tenants.values(), self.cache.pool, self.speculator
        return Stats(
            running=sum(len(tenant.running) for tenant in tenants),
            waiting=sum(len(tenant.waiting) for tenant in tenants),
            used_blocks=pool.total - pool.free,
            total_blocks=pool.total,
            sessions=len(self.sessions),
            running_adapters=self.queues.adapters.running,
            waiting_adapters=self.queues.adapters.waiting,
            preemptions=self.scheduler.preemptor.preemptions,
            drafts=speculator.drafts if speculator else 0,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_tokens=speculator.accepted if speculator else 0,
            tiers=self.tiers.stats() if self.tiers else (),
            **vars(self.outputs.totals),
        )

    def _start_tiers(
        self, options: EngineOptions, runtime: Runtime, cost: CostModel
    ) -> "TierManager":
        # Only now, so that an engine without tiers runs without their libraries.
        from headrace.engine.tiers.fingerprint import fingerprint
        from headrace.engine.tiers.manager import TierManager

        description, runner = self.description, runtime.runner
        if not description.info.prefix_cacheable:
            raise StartupError(
                "kv_offload_gib, kv_cache_dir and kv_role need a prefix cache, "
                f"and {description.info.architecture} runs without one"
            )
        digest = fingerprint(options, runner.backend, runtime.layout, runtime.folders)
        tiers = TierManager(options, description, runner, runtime.layout, self.queues, cost, digest)
        self.description = replace(description, warnings=description.warnings + tiers.warnings)
        return tiers

    def _on_cache_event(self, event: CacheEvent) -> None:
        self.outputs.update.cache_events.append(event)
