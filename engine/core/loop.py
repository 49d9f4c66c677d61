"""The background task that plans steps, hands them to the worker thread and commits them."""

import asyncio
import logging
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from headrace.engine.core.masks import MaskQueue
from headrace.engine.core.output_processor import OutputProcessor
from headrace.engine.core.step_builder import StepBuilder
from headrace.engine.errors import AbortedError, GenerationError, HeadraceError
from headrace.engine.scheduling.admission import Admission
from headrace.engine.scheduling.cost import Work
from headrace.engine.scheduling.scheduler import Scheduler
from headrace.engine.scheduling.sequence import Plan
from headrace.engine.scheduling.turns import Turns
from headrace.engine.worker.runner import Runner
from headrace.engine.worker.step import Step, StepOutput

if TYPE_CHECKING:  # imported only by an engine that has tiers
    from headrace.engine.tiers.manager import TierManager

logger = logging.getLogger("headrace")

_RESTORE_POLL = 0.05  # seconds between looks at whether a restore is late


class _Launched(NamedTuple):
    plan: Plan
    draw_indices: list[int | None]
    at: float


class EngineLoop:
    """Runs steps while there is work, as a task on the caller's event loop.

    That loop owns all scheduling state, so admission answers mid-step without locks. The task ends
    with the work, so an engine can serve one event loop after another.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        admission: Admission,
        outputs: OutputProcessor,
        runner: Runner,
        worker: ThreadPoolExecutor,
        step_timeout: float,
        tiers: "TierManager | None" = None,
        turns: Turns | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.admission = admission
        self.outputs = outputs
        self._builder = StepBuilder(scheduler.queues, outputs.states)
        self._masks = MaskQueue(outputs)
        self._tiers = tiers
        if tiers:
            tiers.restorer.on_change = self._masks.interrupt
        self._turns = turns
        self._runner = runner
        self._worker = worker
        self._step_timeout = step_timeout
        self._in_flight: deque[_Launched] = deque()
        self._committed_at = 0.0
        self._task: asyncio.Task[None] | None = None
        self._step_began: float | None = None
        self._stop_cause: str | None = None

    @property
    def busy(self) -> bool:
        return self.has_steps or self._restoring

    @property
    def has_steps(self) -> bool:
        """Says whether steps are in flight or to come. An abandoned restore may outlast them."""
        return bool(self.outputs.states or self._in_flight)

    @property
    def _restoring(self) -> bool:
        return self._tiers is not None and self._tiers.restorer.pending

    def fault(self) -> str | None:
        """Says why the engine cannot go on, or returns None."""
        began = self._step_began
        if began is not None and time.monotonic() - began > self._step_timeout:
            return f"a step has been running for more than {self._step_timeout:g} s"
        return self._stop_cause or self._runner.fault()

    def check_usable(self) -> None:
        if fault := self.fault():
            raise GenerationError(f"the engine has stopped: {fault}")
        if self._task and self._task.get_loop() is not asyncio.get_running_loop():
            raise RuntimeError("the engine is busy in another event loop")

    def wake(self) -> None:
        self._masks.interrupt()
        if self._task is None:
            self._task = asyncio.create_task(self._run(), name="headrace-engine")
            self._task.add_done_callback(self._on_done)

    async def idle(self) -> None:
        while self._task is not None:
            await asyncio.wait([self._task])

    def close(self) -> None:
        self._stop_cause = self._stop_cause or self._runner.fault() or "it was closed"
        self._stop_all(AbortedError("the engine was closed"))
        self._runner.close()

    def next_step(self) -> Step | None:
        """Plans and builds the next step, or returns None if nothing can be launched now."""
        if self._tiers:
            self._tiers.restorer.poll()
        plan = self.scheduler.plan()
        if not plan and self._is_stuck():
            self._break_deadlock()
            plan = self.scheduler.plan()
        if not plan:
            return None
        now = time.monotonic()
        self.outputs.note_begun(plan, now)
        step, draw_indices = self._builder.build(plan, self.outputs.fail)
        self._in_flight.append(_Launched(plan, draw_indices, now))
        self.admission.step_ends_at = now + self.scheduler.cost.seconds(plan.work)
        return step

    def commit(self, output: StepOutput | Exception) -> None:
        """Applies the output, or the failure, of the oldest step in flight."""
        (plan, draw_indices, launched_at), now = self._in_flight.popleft(), time.monotonic()
        if isinstance(output, Exception):
            self.outputs.fail_step(plan, output)
        else:
            seconds = now - max(launched_at, self._committed_at)
            if self.scheduler.cost.learns:
                self._learn_times(plan, seconds, now - self._committed_at)
            self.outputs.commit(plan, draw_indices, output, now)
            self._masks.after_step(plan, seconds)
        self.scheduler.finish_step(plan)
        if self._tiers:
            self._tiers.after_step()
        self.outputs.totals.steps += 1
        self._committed_at = self.admission.step_ends_at = now

    def _learn_times(self, plan: Plan, seconds: float, since_last_step: float) -> None:
        if speculator := self.outputs.speculator:
            speculator.time_step(plan, since_last_step)
        if not any(chunk.drafts for chunk in plan.chunks):  # or it would learn a drafter's time
            self.scheduler.cost.learn(plan.work, seconds)

    async def _run(self) -> None:
        while self.busy:
            if self._masks.expected:
                await self._masks.wait_for_expected()
            may_launch = self._take_turn()
            step = self.next_step() if may_launch else None
            if step is None and not self._in_flight:
                self.outputs.flush()
                await (self._wait_for_work() if may_launch else self._wait_for_turn())
                continue
            self._step_began = time.monotonic()
            running = self._worker.submit(self._runner.advance, step)
            self.outputs.flush()  # only now, so that the device does not wait for it
            try:
                output = await asyncio.shield(asyncio.wrap_future(running))
            except asyncio.CancelledError:
                self._drain(running)
                raise
            finally:
                self._step_began = None
            if output is not None:
                self.commit(output)
        self._task = None
        self._leave_turn()
        self.outputs.flush()

    def _take_turn(self) -> bool:
        turns, scheduler = self._turns, self.scheduler
        if turns is None:
            return True
        longest = scheduler.step_allowance(scheduler.cost.seconds(Work()))
        weights = scheduler.queues.tenants.weights()
        may_launch = turns.take(weights, longest, in_flight=bool(self._in_flight))
        scheduler.crowded = turns.crowded
        return may_launch

    def _leave_turn(self) -> None:
        if self._turns:
            self._turns.leave()

    async def _wait_for_turn(self) -> None:
        assert self._turns
        await self._turns.wait()
        self._committed_at = time.monotonic()  # the wait is no part of the next step's time

    async def _wait_for_work(self) -> None:
        self._leave_turn()
        if self._restoring:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESTORE_POLL):
                    await self._masks.wait_for_change()
        else:
            await (self._masks.wait_for_change() if self._masks.pending else asyncio.sleep(0))

    def _is_stuck(self) -> bool:
        waits = self._in_flight or self._masks.pending or self._restoring
        return bool(self.outputs.states) and not waits

    def _break_deadlock(self) -> None:
        stuck = self.scheduler.break_deadlock()
        if stuck and stuck.generated:
            self.outputs.cut_short(stuck)
        elif stuck:
            cause = "the cache has no room for this request beside the windowed sessions"
            refusal = self.admission.refusal(stuck.request.caller, "cache_full", cause)
            self.outputs.stop(self.outputs.states[stuck.request].generation, refusal)

    def _stop_all(self, error: HeadraceError) -> None:
        for generation in list(self.outputs.generations.values()):
            self.outputs.stop(generation, error)
        self.outputs.flush()

    def _drain(self, running: Future[StepOutput | Exception | None]) -> None:
        """Finishes the steps in flight when the event loop is closing, so that no block is lost."""
        self._stop_all(AbortedError("the event loop was closed"))
        while True:
            if (output := running.result(self._step_timeout)) is not None:
                self.commit(output)
            if not self._in_flight:
                return
            running = self._worker.submit(self._runner.advance, None)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        if self._task is task:
            self._task = None
        if task.cancelled():
            self._stop_all(AbortedError("the event loop was closed"))
        elif error := task.exception():
            logger.critical("the engine loop died", exc_info=error)
            self._stop_cause = f"its loop died of {type(error).__name__}"
            self.outputs.generations.clear()  # the scheduler's state can no longer be trusted
            self.outputs.update.fatal = GenerationError(
                f"the engine has stopped: {self._stop_cause}"
            )
            self.outputs.flush()
