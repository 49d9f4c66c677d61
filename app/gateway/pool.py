"""Several models within one budget of memory: loads them, swaps them, and restarts a dead one."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any

import psutil

from headrace.app.gateway.catalog import Catalog
from headrace.app.gateway.residence import Holder, Residence, Waiter
from headrace.app.gateway.served_model import ServedModel
from headrace.app.gateway.swaps import SwapPlanner
from headrace.app.settings import Settings
from headrace.app.telemetry.record import RequestRecord
from headrace.engine.errors import GenerationError, OverloadedError, naming
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.info import MemoryPlan
from headrace.engine.inputs import Caller
from headrace.engine.scheduling.waits import FLOOD, LONGEST_HINT, MARGIN, time_left
from headrace.engine.tiers.disk_files import FOLDER, delete_blocks
from headrace.engine.transport.process import ProcessClient

logger = logging.getLogger("headrace")

_POLL, _IDLE_POLL = 0.02, 0.25  # seconds, with and without a model that waits for its load
# A first load is taken to be slow, so that its Retry-After is true. Later ones are measured.
_FIRST_LOAD_SECONDS, _FIRST_LOAD_RATE = 3.0, 200e6
_RETRY_MARGIN = 1.25
_RETRY_GRACE = 2.0  # seconds that a model is kept past a Retry-After, which is rounded up
_LONGEST_BACKOFF = 60.0  # seconds
_SAVING_SECONDS = 10.0  # for the disk tier's last writes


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
        self._start_engine = start_engine
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    def load_at_start(self) -> None:
        """Blocks. They load one after another, so that each times its steps undisturbed."""
        for residence in self._all:
            if not residence.on_demand:
                began = time.monotonic()
                with naming(residence.model.name):
                    self._attach_engine(residence)
                self._note_loaded(residence, began)

    async def start(self, on_stop_signal: Callable[[], None] | None = None) -> None:
        """A signal to one engine ends only that one. One to the whole group comes here too."""
        for residence in self._all:
            if residence.state == "loaded":
                await self._connect(residence)
        self._spawn(self._keep_house())

    async def hold(self, model: ServedModel, request: RequestRecord, caller: Caller) -> None:
        residence = self._residences[model]
        self._check_health(residence)
        if residence.is_open:
            residence.holders[request] = Holder(caller, time.monotonic())
            return
        limit = self._admit(residence, caller)
        granted = asyncio.get_running_loop().create_future()
        residence.waiters[request] = Waiter(caller, granted)
        self._advance()
        try:
            await asyncio.wait_for(granted, None if limit == math.inf else time_left(caller, limit))
        except TimeoutError:
            cause = f"the request waited {limit:g} s for its model to be loaded"
            raise self._refusal(residence, "wait_expired", cause) from None

    def release(self, request: RequestRecord) -> None:
        now = time.monotonic()
        for residence in self._all:
            residence.release(request, now)

    def may_swap(self, model: ServedModel) -> bool:
        return self._residences[model].on_demand and not self.plan.has_room(self.plan.models)

    async def flush_cache(self, tenant: str) -> None:
        for residence in self._all:
            while not await self._flush(residence, tenant):
                await asyncio.sleep(_POLL)

    def process_ids(self) -> list[int]:
        return [process.pid for process in psutil.Process().children(recursive=True)]

    def fault(self) -> None:
        """An engine's fault is its own model's alone."""

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for residence in self._all:
            self._refuse_waiters(
                residence, OverloadedError("The server has shut down.", "draining", 1)
            )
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

    def _admit(self, residence: Residence, caller: Caller) -> float:
        """Returns how long a request may wait for its model, or raises its refusal."""
        settings, now = residence.model.settings, time.monotonic()
        if now < residence.retry_at or self._closed:
            raise self._unavailable(residence)
        if caller.background:
            return math.inf
        if (
            len(residence.waiters)
            >= residence.model.limits.max_num_seqs + settings.max_queued_requests
        ):
            raise self._refusal(residence, "queue_full", "the queue is full")
        # As in an engine, one user who is alone gains nothing from a refusal.
        present = [each for other in self._all for each in other.live_callers()]
        is_alone = len(present) < FLOOD and all(each.tenant == caller.tenant for each in present)
        limit = math.inf if caller.max_wait is None else caller.max_wait
        limit = limit if is_alone else min(limit, settings.max_wait)
        wait = self._swaps.seconds_until_loaded(residence, now)
        if wait * MARGIN > time_left(caller, limit):
            cause = f"its model would take about {wait:.1f} s to load, and the limit is {limit:g} s"
            raise self._refusal(residence, "predicted_wait", cause)
        return limit

    def _refusal(self, residence: Residence, reason: str, cause: str) -> OverloadedError:
        """Books the load that its Retry-After counts on."""
        now = time.monotonic()
        delay = _RETRY_MARGIN * self._swaps.seconds_until_loaded(residence, now)
        delay = min(delay, LONGEST_HINT) + random.uniform(0.1, 0.5)
        residence.booked_until = max(residence.booked_until, now + delay + _RETRY_GRACE)
        self._advance()
        return OverloadedError(f"The request cannot be served in time: {cause}.", reason, delay)

    def _unavailable(self, residence: Residence) -> OverloadedError:
        message = f"The model {residence.model.name!r} could not be loaded; see the server's log."
        delay = max(0.0, residence.retry_at - time.monotonic())
        return OverloadedError(message, "model_unavailable", delay)

    async def _keep_house(self) -> None:
        while True:
            for residence in self._all:
                self._check_health(residence)
            self._advance()
            is_busy = any(each.wanted_since is not None for each in self._all)
            await asyncio.sleep(_POLL if is_busy else _IDLE_POLL)

    def _check_health(self, residence: Residence) -> None:
        if residence.state == "loaded" and (fault := residence.model.engine.fault()):
            if time.monotonic() - residence.since > _LONGEST_BACKOFF:
                residence.failures = 0
            self._note_failure(residence, "a model's engine has stopped", fault)
            residence.failures += 1  # only now, so that a first fault brings no wait
            self._begin_unloading(residence, is_well=False)

    def _advance(self) -> None:
        """Does what can be done now for the model at the head of the queue. One loads at a time."""
        if self._closed:
            return
        now = time.monotonic()
        for each in self._all:
            if each.state != "loading" and (each.is_open or not each.is_wanted(now)):
                each.wanted_since = None
            elif each.wanted_since is None and (each.on_demand or each.state != "loaded"):
                each.wanted_since = now
        queue = self._swaps.queue(now)
        wanted = next((e for e in queue if e.state != "loaded" and now >= e.retry_at), None)
        victims = []
        if wanted and wanted.state == "unloaded":
            victims = self._swaps.victims(wanted, self._swaps.in_memory())
            if not victims:
                wanted.state, wanted.since = "loading", now
                self._spawn(self._load(wanted))
        to_live = bool(wanted and wanted.is_wanted_live(now))
        for each in self._all:
            if each.state == "loaded":
                gives_way = each in victims and (
                    each.closing or each.gives_way(now, to_live=to_live)
                )
                each.closing = gives_way or each.signalled
                self._wind_down(each) if each.closing else self._grant(each, now)

    def _grant(self, residence: Residence, now: float) -> None:
        for request, (caller, granted) in residence.waiters.items():
            if not granted.done():
                residence.holders[request] = Holder(caller, now)
                granted.set_result(None)
        residence.waiters.clear()
        residence.kept_until = max(residence.kept_until, residence.booked_until)
        residence.booked_until = 0.0

    def _wind_down(self, residence: Residence) -> None:
        """Live requests finish. Batches' lines are cut off, and will be run again."""
        background = residence.working(background=True)
        for request in background:
            request.interrupted = True
            request.abort()
        if not background and not residence.working(background=False):
            self._begin_unloading(residence, is_well=True)

    async def _load(self, residence: Residence) -> None:
        model, began = residence.model, time.monotonic()
        try:
            async with asyncio.timeout(model.settings.step_timeout + 10 * residence.load_seconds):
                await asyncio.to_thread(self._attach_engine, residence)
                await self._connect(residence)
        except Exception as error:  # no model may keep the others from serving
            cause = str(error) or type(error).__name__
            residence.failures += 1
            self._note_failure(residence, "a model could not be loaded", cause)
            self._refuse_waiters(residence, self._unavailable(residence))
            await self._unload(residence, is_well=False)
            return
        self._note_loaded(residence, began)
        self._grant(residence, time.monotonic())
        fields = {"model": model.name, "seconds": round(time.monotonic() - began, 2)}
        logger.info("model loaded", extra={"fields": fields})

    def _attach_engine(self, residence: Residence) -> None:
        """Blocks."""
        model = residence.model
        residence.client = client = self._start_engine(model.settings)
        if self._closed:  # too late for `close` to have seen it
            client.kill()
        model.attach(AsyncEngine(client.wait_until_loaded(), model.settings))

    async def _connect(self, residence: Residence) -> None:
        def on_stop_signal() -> None:
            residence.signalled = residence.state == "loaded" and not self.draining

        await residence.model.start(on_stop_signal)

    def _note_loaded(self, residence: Residence, began: float) -> None:
        now = time.monotonic()
        seconds = now - began
        earlier = residence.load_seconds if residence.model.loads > 1 else seconds
        residence.load_seconds = max(seconds, (earlier + seconds) / 2)
        residence.state, residence.since = "loaded", now

    def _note_failure(self, residence: Residence, message: str, cause: str) -> None:
        logger.error(message, extra={"fields": {"model": residence.model.name, "cause": cause}})
        if residence.failures:
            backoff = min(2.0 ** min(residence.failures, 10), _LONGEST_BACKOFF)
            residence.retry_at, residence.booked_until = time.monotonic() + backoff, 0.0

    def _refuse_waiters(self, residence: Residence, error: OverloadedError) -> None:
        for waiter in residence.waiters.values():
            if not waiter.granted.done():
                waiter.granted.set_exception(error)
        residence.waiters.clear()

    def _begin_unloading(self, residence: Residence, *, is_well: bool) -> None:
        residence.state, residence.model.is_loaded = "unloading", False
        self._spawn(self._unload(residence, is_well=is_well))

    async def _unload(self, residence: Residence, *, is_well: bool) -> None:
        residence.state, residence.closing, residence.signalled = "unloading", False, False
        if is_well:
            residence.failures = 0
            with suppress(TimeoutError, GenerationError):
                await asyncio.wait_for(residence.model.engine.idle(), _SAVING_SECONDS)
            logger.info("model unloaded", extra={"fields": {"model": residence.model.name}})
        if client := residence.client:
            client.kill()
            await asyncio.to_thread(client.shut_down)
        residence.client, residence.state = None, "unloaded"
        residence.holders.clear()
        self._advance()

    async def _flush(self, residence: Residence, tenant: str) -> bool:
        """Returns False if it must be tried again, since the model is coming or going."""
        model = residence.model
        if residence.state == "unloaded":
            loads = model.loads
            if folder := model.settings.kv_cache_dir:
                try:
                    await asyncio.to_thread(delete_blocks, folder.expanduser() / FOLDER, tenant)
                except OSError as error:
                    message = f"the cache's files could not be deleted: {error.strerror}"
                    raise GenerationError(message) from error
            return model.loads == loads
        if residence.state != "loaded":
            return False
        engine = model.engine
        engine.flush_cache(tenant)
        try:
            await engine.cache_flushed(tenant)
        except GenerationError:
            if not engine.fault() or self._closed:
                raise
            return False
        return True

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, context=Context())  # it is no request's, and no key's
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
