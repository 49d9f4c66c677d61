"""Takes one batch from whatever status it has to its end. Any step can be done twice."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

from headrace.app.batches.endpoints import Endpoints
from headrace.app.batches.files import Files
from headrace.app.batches.ledger import Ledger
from headrace.app.batches.lines import Answer, LineError, scan
from headrace.app.batches.records import ENDED, Batch, Records
from headrace.app.batches.runner import LineRunner
from headrace.app.batches.weights import WeightsGuard
from headrace.app.errors import ApiError, as_api_error
from headrace.app.gateway.keys import Key
from headrace.app.storage.data_dir import storage_errors
from headrace.engine.scheduling.executor import current_tenant

logger = logging.getLogger("headrace")

_RETRY_AFTER = 1.0  # seconds
_EXPIRED = LineError("batch_expired", "the batch expired before this line was answered")
_CANCELLED = LineError("batch_cancelled", "the batch was cancelled before this line was answered")


class Job:
    """`turn` lets one batch of a key run at a time, and `scanning` one of its files be read."""

    def __init__(
        self,
        batch: Batch,
        endpoints: Endpoints,
        files: Files,
        records: Records,
        turn: asyncio.Lock,
        scanning: asyncio.Lock,
    ) -> None:
        self.obstacle: ApiError | None = None  # why it is waiting, if it is not for its turn
        self._batch = batch
        self._endpoints = endpoints
        self._files = files
        self._records = records
        self._turn = turn
        self._scanning = scanning
        self._ledger = Ledger(files.database, batch.id)
        self._input = files.folder / batch.input_file_id
        self._advance = partial(records.advance, batch.tenant, batch.id)
        self._deadline: asyncio.Timeout | None = None
        self._cancelled = False
        self._held_back: tuple[ApiError, object] | None = None  # why, and with which adapters

    async def run(self) -> None:
        current_tenant.set(self._batch.tenant)
        await self._persist(self._finish_alone)

    def cancel(self) -> None:
        """After the status has become "cancelling"."""
        self._cancelled = True
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def _finish_alone(self) -> None:
        """Holds the batch's lock. An obstacle lets it go, since another server may have none."""
        while (lock := self._files.database.folder.try_lock(self._batch.id)) is None:
            self.obstacle = None
            await asyncio.sleep(_RETRY_AFTER)
        with lock:
            await self._finish()
            lock.remove()

    async def _finish(self) -> None:
        batch = self._batch
        status = (await self._records.get(batch.tenant, batch.id))["status"]
        if status in ENDED:  # on another server
            return
        if status == "validating":
            status = await self._validate()
        if status == "in_progress":
            await self._run_until_deadline()
            status = await self._advance(["in_progress"], "finalizing")
        if status not in ENDED:
            status = await self._finalize(cancelled=status == "cancelling")
        self._log("batch ended", status=status)

    async def _validate(self) -> str:
        settings = self._endpoints.gateway.settings
        most = settings.max_batch_lines
        async with self._scanning:
            with storage_errors(), self._input.open("rb") as file:
                lines = scan(file, [self._batch.endpoint], settings)
                errors = await self._ledger.fill(islice(lines, most + 1))
        tally = await self._ledger.tally()
        if tally.total > most:
            message = f"The file has more than {most} requests (--max-batch-lines)."
            errors = [LineError("too_many_requests", message).describe(None)]
        elif not tally.total:
            errors = [LineError("empty_file", "The file has no requests.").describe(None)]
        runs = tally.failed < tally.total <= most
        return await self._advance(["validating"], "in_progress" if runs else "failed", errors)

    async def _run_until_deadline(self) -> None:
        left = self._batch.expires_at - time.time()
        if left > 0 and not self._cancelled:
            key = self._key()
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(left) as self._deadline, self._turn:
                        await self._run_lines(key)
            finally:
                self._deadline = None

    async def _run_lines(self, key: Key) -> None:
        endpoints, models = self._endpoints, self._endpoints.gateway.models
        adapters = [dict(model.adapters) for model in models]
        if self._held_back and self._held_back[1] == adapters:  # spares reading every line again
            raise self._held_back[0].with_traceback(None)
        await self._check_room()
        weights = WeightsGuard(endpoints.gateway, endpoints.digests, self._ledger)
        await weights.begin(self._batch.model)
        self.obstacle = None
        self._log("batch started")
        runner = LineRunner(endpoints, key, weights, self._store)
        if obstacle := await runner.run(self._ledger, self._input):
            same = adapters == [model.adapters for model in models]
            self._held_back = (obstacle, adapters) if same and not obstacle.is_refusal else None
            raise obstacle

    def _key(self) -> Key:
        """A server started with another model or other keys must not answer for this one."""
        gateway = self._endpoints.gateway
        gateway.models.find(self._batch.model)
        if key := gateway.keys.named(self._batch.tenant):
            return key
        raise ApiError(403, "The key of this batch is no longer valid.", code="invalid_api_key")

    async def _store(self, answers: list[Answer]) -> None:
        """Holds on to them while the disk is full, and then the runner starts no more."""
        await self._persist(partial(self._ledger.record, answers))
        tally = await self._ledger.tally()
        if tally.completed + tally.failed < tally.total:
            await self._persist(self._check_room)

    async def _check_room(self) -> None:
        await self._files.quota.check(self._batch.tenant)

    async def _finalize(self, *, cancelled: bool) -> str:
        tally = await self._ledger.tally()
        if not tally.scanned:  # cancelled, and then a crash before the whole file had been read
            await self._records.end(self._batch, "cancelled", {})
            return "cancelled"
        status = "completed"
        if cancelled or tally.completed + tally.failed < tally.total:
            status = "cancelled" if cancelled else "expired"
        with storage_errors(), ExitStack() as on_failure:
            drafts = {}
            for kind in ("output", "error"):
                drafts[kind] = await self._files.draft()
                on_failure.callback(drafts[kind].discard)
            unanswered = _CANCELLED if cancelled else _EXPIRED
            await self._ledger.export(drafts["output"].file, drafts["error"].file, unanswered)
            for draft in drafts.values():
                await asyncio.to_thread(draft.seal)
            outputs = {kind: draft for kind, draft in drafts.items() if draft.size}
            try:
                await self._records.end(self._batch, status, outputs)
            except asyncio.CancelledError:
                on_failure.pop_all()
                for draft in drafts.values():
                    draft.abandon()
                raise
            on_failure.pop_all()
            for kind, draft in drafts.items():
                (draft.keep if kind in outputs else draft.discard)()
        return status

    async def _persist(self, step: Callable[[], Awaitable[None]]) -> None:
        """Try until it works: a full disk or a missing model is no fault of the batch."""
        while True:
            try:
                await step()
            except Exception as error:
                obstacle = as_api_error(error)
                if self.obstacle is None:
                    self._log("batch is waiting", logging.WARNING, error=obstacle.code)
                self.obstacle = obstacle
                await asyncio.sleep(max(_RETRY_AFTER, obstacle.retry_after or 0))
            else:
                self.obstacle = None
                return

    def _log(self, message: str, level: int = logging.INFO, **more: object) -> None:
        fields = {"batch": self._batch.id, "key": self._batch.tenant, **more}
        logger.log(level, message, extra={"fields": fields})
