"""Several models within one budget of memory: loads them, swaps them, and restarts a dead one."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import psutil

from headrace.app.gateway.catalog import Catalog
from headrace.app.gateway.engine_lifecycle import EngineLifecycle
from headrace.app.gateway.load_admission import LoadAdmission, unavailable
from headrace.app.gateway.residence import Holder, Residence, Waiter
from headrace.app.gateway.served_model import ServedModel
from headrace.app.gateway.swaps import SwapPlanner
from headrace.app.settings import Settings
from headrace.app.telemetry.record import RequestRecord
from headrace.engine.errors import OverloadedError, naming
from headrace.engine.info import MemoryPlan
from headrace.engine.inputs import Caller
from headrace.engine.scheduling.waits import time_left
from headrace.engine.transport.process import ProcessClient

_POLL, _IDLE_POLL = 0.02, 0.25  # seconds, with and without a model that waits for its load
# A first load is taken to be slow, so that its Retry-After is true. Later ones are measured.
_FIRST_LOAD_SECONDS, _FIRST_LOAD_RATE = 3.0, 200e6
_shut_down = partial(OverloadedError, "The server has shut down.", "draining", 1.0)


class ModelPool(Catalog):
    is_pool = True

    def __init__(
        self,
        models: Sequence[Settings],
        plan: MemoryPlan,
        start_engine: Callable[[Settings], ProcessClient],
    ) -> None:
        self.plan = plan
        self._residences: dict[ServedModel, Residence] = {}
        for settings in models:
            each = plan.models[settings.name]
            model = ServedModel(settings, each.info, each.limits, each.takes_images)
            seconds = _FIRST_LOAD_SECONDS + each.weight_bytes / _FIRST_LOAD_RATE
            self._residences[model] = Residence(model, seconds)
        super().__init__(list(self._residences))
        self._all = list(self._residences.values())
        self._swaps = SwapPlanner(self._all, plan)
        self._admission = LoadAdmission(self._all, self._swaps)
        self._engines = EngineLifecycle(start_engine)
        self._tasks: set[asyncio.Task[None]] = set()

    def load_at_start(self) -> None:
        """Blocks. They load one after another, so that each times its steps undisturbed."""
        for residence in self._all:
            if not residence.on_demand:
                with naming(residence.model.name):
                    self._engines.load_now(residence)

    async def start(self, on_stop_signal: Callable[[], None] | None = None) -> None:
        """A signal to one engine ends only that one. One to the whole group comes here too."""
        for residence in self._all:
            if residence.state == "loaded":
                await self._engines.connect(residence)
        self._spawn(self._keep_house())

    async def hold(self, model: ServedModel, request: RequestRecord, caller: Caller) -> None:
        residence = self._residences[model]
        self._check_health(residence)
        if residence.is_open:
            residence.holders[request] = Holder(caller, time.monotonic())
            return
        if self._engines.closed:
            raise _shut_down()
        try:
            limit = self._admission.check(residence, caller)
        except OverloadedError:
            self._advance()  # it may have booked a load
            raise
        granted = asyncio.get_running_loop().create_future()
        residence.waiters[request] = Waiter(caller, granted)
        self._advance()
        try:
            await asyncio.wait_for(granted, None if limit == math.inf else time_left(caller, limit))
        except TimeoutError:
            cause = f"the request waited {limit:g} s for its model to be loaded"
            raise self._admission.refusal(residence, "wait_expired", cause) from None

    def release(self, request: RequestRecord) -> None:
        now = time.monotonic()
        for residence in self._all:
            residence.release(request, now)

    def may_swap(self, model: ServedModel) -> bool:
        return self._residences[model].on_demand and not self.plan.has_room(self.plan.models)

    async def flush_cache(self, tenant: str) -> None:
        for residence in self._all:
            await self._engines.flush_cache(residence, tenant)

    def process_ids(self) -> list[int]:
        return [process.pid for process in psutil.Process().children(recursive=True)]

    def fault(self) -> None:
        """An engine's fault is its own model's alone."""

    def close(self) -> None:
        self._engines.closed = True
        for task in self._tasks:
            task.cancel()
        for residence in self._all:
            residence.refuse_waiters(_shut_down())
            if residence.state == "loaded":
                residence.model.engine.close()
            elif residence.client:
                residence.client.kill()

    def kill(self) -> None:
        for residence in self._all:
            if client := residence.client:
                client.kill()

    def shut_down(self) -> None:
        for residence in self._all:
            if client := residence.client:
                client.shut_down()

    async def _keep_house(self) -> None:
        while True:
            for residence in self._all:
                self._check_health(residence)
            self._advance()
            is_busy = any(each.wanted_since is not None for each in self._all)
            await asyncio.sleep(_POLL if is_busy else _IDLE_POLL)

    def _check_health(self, residence: Residence) -> None:
        if self._engines.has_failed(residence):
            self._begin_unloading(residence, is_well=False)

    def _advance(self) -> None:
        """Does what can be done now for the model at the head of the queue. One loads at a time."""
        if self._engines.closed:
            return
        now, victims = time.monotonic(), []
        wanted = self._next_to_load(now)
        if wanted and wanted.state == "unloaded":
            victims = self._swaps.victims(wanted, self._swaps.in_memory())
            if not victims:
                wanted.state, wanted.since = "loading", now
                self._spawn(self._load(wanted))
        to_live = bool(wanted and wanted.is_wanted_live(now))
        for each in (each for each in self._all if each.state == "loaded"):
            gives_way = each in victims and (each.closing or each.gives_way(now, to_live=to_live))
            each.closing = gives_way or (each.signalled and not self.draining)
            if each.closing:
                self._wind_down(each)
            else:
                each.grant(now)

    def _next_to_load(self, now: float) -> Residence | None:
        """Brings the queue up to date. Its head may be loading already."""
        for each in self._all:
            if each.state != "loading" and (each.is_open or not each.is_wanted(now)):
                each.wanted_since = None
            elif each.wanted_since is None and (each.on_demand or each.state != "loaded"):
                each.wanted_since = now
        queue = self._swaps.queue(now)
        return next(
            (each for each in queue if each.state != "loaded" and now >= each.retry_at), None
        )

    def _wind_down(self, residence: Residence) -> None:
        """Live requests finish. Batches' lines are cut off, and will be run again."""
        background = residence.working(background=True)
        for request in background:
            request.interrupted = True
            request.abort()
        if not background and not residence.working(background=False):
            self._begin_unloading(residence, is_well=True)

    async def _load(self, residence: Residence) -> None:
        if await self._engines.load(residence):
            residence.grant(time.monotonic())
        else:
            residence.refuse_waiters(unavailable(residence))
            self._begin_unloading(residence, is_well=False)

    def _begin_unloading(self, residence: Residence, *, is_well: bool) -> None:
        async def unload() -> None:
            await self._engines.unload(residence, is_well=is_well)
            self._advance()

        residence.state, residence.model.is_loaded = "unloading", False
        residence.closing = residence.signalled = False
        self._spawn(unload())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, context=Context())  # it is no request's, and no key's
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
