"""Keeps the engine fed with a batch's unanswered lines, and hands their answers on to be stored."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

from headrace.app.batches.endpoints import Endpoints, job_of
from headrace.app.batches.ledger import Ledger
from headrace.app.batches.lines import Answer, Line, LineRequest, request_of
from headrace.app.batches.weights import WeightsGuard
from headrace.app.errors import ApiError
from headrace.app.gateway.keys import Key
from headrace.app.storage.data_dir import StorageError, storage_errors

_LARGE_LINE = 1 << 16  # bytes; a larger one is read off the event loop
_COMMIT_SPACING = 0.05  # seconds; answers that come within them share one flush of the disk


class LineRunner:
    """An answer counts once `store` has returned. After a crash, the others are run again."""

    def __init__(
        self,
        endpoints: Endpoints,
        key: Key,
        weights: WeightsGuard,
        store: Callable[[list[Answer]], Awaitable[None]],
    ) -> None:
        self._endpoints = endpoints
        self._key = key
        self._weights = weights
        self._store = store
        self._held_back: ApiError | None = None
        # A whole batch waits in the engine, so that a place is filled in the step that frees it.
        window = 2 * endpoints.gateway.models.largest_batch
        self._slots = asyncio.Semaphore(window)
        self._answers: asyncio.Queue[Answer] = asyncio.Queue(4 * window)
        self._turn = asyncio.Lock()  # at the key's quota

    async def run(self, ledger: Ledger, path: Path) -> ApiError | None:
        """Answers every line that it can. Returns why some must wait, if any must."""
        try:
            with storage_errors(), path.open("rb") as file:
                async with asyncio.TaskGroup() as tasks:
                    storing = tasks.create_task(self._store_answers())
                    await self._feed(ledger, file.fileno())
                    await self._answers.join()
                    storing.cancel()
        except ExceptionGroup as group:
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        return self._held_back

    async def _feed(self, ledger: Ledger, file: int) -> None:
        async with asyncio.TaskGroup() as tasks, aclosing(ledger.unanswered()) as lines:
            async for line in lines:
                await self._slots.acquire()
                tasks.create_task(self._run_line(line, file))
                await asyncio.sleep(0)  # live requests get the event loop between any two lines

    async def _run_line(self, line: Line, file: int) -> None:
        def read() -> LineRequest:
            with storage_errors():
                return request_of(os.pread(file, line.length, line.offset))

        request = await asyncio.to_thread(read) if line.length > _LARGE_LINE else read()
        while await self._has_weights(request):
            try:
                answer = await self._attempt(line, request)
            except ApiError as refusal:
                if refusal.retry_after is None:
                    raise
                if refusal.code == "model_unavailable":  # the other models' lines go on
                    self._held_back = refusal
                    break
                await asyncio.sleep(refusal.retry_after)
                continue
            if await self._has_weights(request):  # its adapter may have been replaced meanwhile
                await self._answers.put(answer)
            break
        self._slots.release()

    async def _has_weights(self, request: LineRequest) -> bool:
        try:
            await self._weights.check(request.model, job_of(request.url))
        except StorageError:
            raise
        except ApiError as obstacle:
            self._held_back = obstacle
            return False
        return True

    async def _attempt(self, line: Line, request: LineRequest) -> Answer:
        quota, accepted = self._key.quota, asyncio.Event()
        answering = self._endpoints.answer
        if not quota.is_limited:
            return await answering(self._key, line, request, accepted)
        await self._endpoints.wait_for_model(self._key, request)  # and not while it has the turn
        # One at a time, since a line's tokens are known only once the engine has taken it.
        async with self._turn:
            while wait := quota.seconds_until_spare():
                await asyncio.sleep(wait)
            task = asyncio.create_task(answering(self._key, line, request, accepted))
            task.add_done_callback(lambda _: accepted.set())
            try:
                await accepted.wait()
            except asyncio.CancelledError:
                task.cancel()
                raise
        return await task

    async def _store_answers(self) -> None:
        queue = self._answers
        while True:
            answers = [await queue.get()]
            answers += [queue.get_nowait() for _ in range(queue.qsize())]
            await self._store(answers)
            for _ in answers:
                queue.task_done()
            await asyncio.sleep(_COMMIT_SPACING)
