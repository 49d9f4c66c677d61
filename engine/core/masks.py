"""Works out grammars' masks beside the event loop, so that a slow one holds up nobody else."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from operator import attrgetter

from headrace.engine.core.output_processor import OutputProcessor
from headrace.engine.decoding.constraint import Constraint
from headrace.engine.errors import GenerationError
from headrace.engine.scheduling.executor import FairExecutor
from headrace.engine.scheduling.sequence import Plan, Request, Sequence

_LEAST_GRACE = 0.002  # seconds


class MaskQueue:
    """Computes masks on threads, one at a time for each request.

    A sequence sits out steps while it `awaits_mask`.
    """

    def __init__(self, outputs: OutputProcessor) -> None:
        self._outputs = outputs
        self._threads = FairExecutor("headrace-masks")
        self._working: set[Request] = set()
        self._expected: set[Request] = set()  # those that the next step waits a moment for
        self._grace = _LEAST_GRACE
        self._change: asyncio.Future[None] | None = None

    @property
    def pending(self) -> bool:
        return any(request.sequences for request in self._working)

    @property
    def expected(self) -> bool:
        return bool(self._expected)

    def after_step(self, plan: Plan, seconds: float) -> None:
        """Start on the masks of the sequences that the step has advanced."""
        for chunk in plan.chunks:
            request = chunk.sequence.request
            if not (request.plain or request in self._working) and self._start_next(request):
                self._grace = max(_LEAST_GRACE, seconds / 2)
                if request.mask_seconds < self._grace:
                    self._expected.add(request)

    async def wait_for_expected(self) -> None:
        """Waits up to half a step for the masks that should be quick, as most are."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace):
                while self._expected:
                    await self.wait_for_change()
        self._expected.clear()

    async def wait_for_change(self) -> None:
        """Waits until a mask is done, or `interrupt` is called."""
        self._change = asyncio.get_running_loop().create_future()
        try:
            await self._change
        finally:
            self._change = None

    def interrupt(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)

    def _start_next(self, request: Request) -> bool:
        waiting = [sequence for sequence in request.sequences if sequence.awaits_mask]
        if not waiting:
            return False
        sequence = min(waiting, key=attrgetter("generated"))
        search = self._outputs.states[request].search
        constraint = search.hypothesis(sequence).constraint if search else None
        assert constraint
        work = self._threads.submit_for(request.caller.tenant, partial(_time_mask, constraint))
        asyncio.wrap_future(work).add_done_callback(partial(self._on_done, sequence))
        self._working.add(request)
        return True

    def _on_done(self, sequence: Sequence, work: asyncio.Future[float]) -> None:
        request = sequence.request
        self._working.remove(request)
        sequence.awaits_mask = False
        if (error := work.exception()) is None:
            request.mask_seconds = work.result()
        elif state := self._outputs.states.get(request):
            panic = GenerationError("the grammar could not be followed")
            self._outputs.fail(state, error if isinstance(error, Exception) else panic)
        if not self._start_next(request):
            self._expected.discard(request)
        self.interrupt()


def _time_mask(constraint: Constraint) -> float:
    """Computes a mask, which the constraint keeps for the next step, and returns its CPU time."""
    began = time.thread_time()
    constraint.mask()
    return time.thread_time() - began
