"""The background task that keeps the worker thread supplied with steps."""

import asyncio
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor

from headrace.engine.core.output_processor import Core
from headrace.engine.errors import AbortedError, GenerationError, HeadraceError
from headrace.engine.worker.runner import Runner
from headrace.engine.worker.step import Outcome

logger = logging.getLogger("headrace")


class EngineLoop:
    """The event loop owns all scheduling state, so admission answers mid-step without locks.

    The task lives only while there is work, so an engine can serve one event loop after another.
    """

    def __init__(
        self, core: Core, runner: Runner, worker: ThreadPoolExecutor, step_timeout: float
    ) -> None:
        self._core = core
        self._runner = runner
        self._worker = worker
        self._step_timeout = step_timeout
        self._task: asyncio.Task[None] | None = None
        self._step_began: float | None = None
        self._death: str | None = None

    def fault(self) -> str | None:
        """Why the engine cannot go on, if it cannot."""
        began = self._step_began
        if began is not None and time.monotonic() - began > self._step_timeout:
            return f"a step has been running for more than {self._step_timeout:g} s"
        return self._death

    def check_usable(self) -> None:
        if fault := self.fault():
            raise GenerationError(f"the engine has stopped: {fault}")
        if self._task and self._task.get_loop() is not asyncio.get_running_loop():
            raise RuntimeError("the engine is busy in another event loop")

    def wake(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._run(), name="headrace-engine")
            self._task.add_done_callback(self._on_done)

    async def idle(self) -> None:
        while self._task is not None:
            await asyncio.wait([self._task])

    def stop_all(self, error: HeadraceError) -> None:
        for generation in list(self._core.generations):
            self._core.stop(generation, error)

    def close(self) -> None:
        self.stop_all(AbortedError("the engine was closed"))
        self._death = "it was closed"

    async def _run(self) -> None:
        core = self._core
        while core.busy:
            step = core.next_step()
            if step is None and not core.in_flight:
                await asyncio.sleep(0)
                continue
            self._step_began = time.monotonic()
            running = self._worker.submit(self._runner.advance, step)
            try:
                outcome = await asyncio.shield(asyncio.wrap_future(running))
            except asyncio.CancelledError:
                self._wind_down(running)
                raise
            finally:
                self._step_began = None
            if outcome is not None:
                core.commit(outcome)
        self._task = None

    def _wind_down(self, running: Future[Outcome | Exception | None]) -> None:
        """The event loop is going: see the steps in flight out, so that no block is lost."""
        self.stop_all(AbortedError("the event loop was closed"))
        while True:
            if (outcome := running.result(self._step_timeout)) is not None:
                self._core.commit(outcome)
            if not self._core.in_flight:
                return
            running = self._worker.submit(self._runner.advance, None)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        if self._task is task:
            self._task = None
        if task.cancelled():
            self.stop_all(AbortedError("the event loop was closed"))
        elif error := task.exception():
            logger.critical("the engine loop died", exc_info=error)
            self._death = f"its loop died of {type(error).__name__}"
            for generation in self._core.generations:  # its own state is past trusting
                generation.end(GenerationError(f"the engine has stopped: {self._death}"))
            self._core.generations.clear()
