"""Threads for work whose size a caller chooses, which tenants get in turn."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Job = tuple[Future[Any], Callable[[], Any]]

current_tenant: ContextVar[str] = ContextVar("current_tenant", default="")

# At least two, or one large job would hold up all of a server that has no keys.
_THREADS_EACH = max(2, min(8, (os.cpu_count() or 1) // 4))


class FairExecutor(ThreadPoolExecutor):
    """Runs jobs on threads, at most `threads_each` for a tenant, and by default four times that.

    A thread that comes free goes to the tenant that has the fewest. As an event loop's default
    executor, it makes `asyncio.to_thread` take turns by `current_tenant`.
    """

    def __init__(
        self, name: str, threads_each: int = _THREADS_EACH, threads_in_all: int = 0
    ) -> None:
        self._threads_each = threads_each
        self._threads_in_all = threads_in_all or 4 * threads_each
        super().__init__(self._threads_in_all, name)
        self._turns = threading.Lock()
        self._waiting: dict[str, deque[_Job]] = {}  # the tenant that has waited longest first
        self._running: Counter[str] = Counter()

    def submit(
        self,
        fn: Callable[Arguments, Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        return self.submit_for(current_tenant.get(), partial(fn, *args, **kwargs))

    def submit_for(self, tenant: str, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._turns:
            self._waiting.setdefault(tenant, deque()).append((future, work))
            turn = self._next_turn()
        if turn:
            super().submit(self._work, turn)
        return future

    def _next_turn(self) -> tuple[str, _Job] | None:
        running = self._running
        if not self._waiting or running.total() == self._threads_in_all:
            return None
        tenant = min(self._waiting, key=running.__getitem__)
        if running[tenant] == self._threads_each:
            return None
        jobs = self._waiting.pop(tenant)
        job = jobs.popleft()
        if jobs:
            self._waiting[tenant] = jobs
        running[tenant] += 1
        return tenant, job

    def _work(self, turn: tuple[str, _Job] | None) -> None:
        while turn:
            tenant, (future, work) = turn
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:  # a panic in a Rust library is no `Exception`
                    future.set_exception(error)
            with self._turns:
                self._running[tenant] -= 1
                turn = self._next_turn()
