"""A server's files and batches: opens their store when it is first needed, and runs the jobs."""

import asyncio
import time
from collections import defaultdict
from contextvars import Context

from headrace.app.batches.endpoints import Endpoints
from headrace.app.batches.files import Files
from headrace.app.batches.job import Job
from headrace.app.batches.lines import Json, LineError
from headrace.app.batches.records import Batch, Records
from headrace.app.batches.schema import FORMAT
from headrace.app.batches.weights import served_names
from headrace.app.errors import ApiError
from headrace.app.storage.data_dir import DataDir
from headrace.app.storage.database import Database
from headrace.app.storage.quota import StorageQuota

_EXPIRE_AFTER = 60.0  # seconds


class BatchService:
    def __init__(self, endpoints: Endpoints, folder: DataDir, quota: StorageQuota) -> None:
        self.database = Database(folder, FORMAT)
        self.files = Files(self.database, quota)
        self.resumed: list[str] = []  # the batches of its model that no server was running
        self._records = Records(self.files)
        self._endpoints = endpoints
        self._jobs: dict[str, Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._scanning: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._opening = asyncio.Lock()
        self._is_open = self._stopped = False
        self._next_expiry = 0.0

    async def keep_house(self) -> None:
        """Takes up what other servers, earlier or running, have begun or cancelled."""
        if not await self.open():
            return
        for batch, status in (await self._records.unfinished()).items():
            self._launch(batch)
            if status == "cancelling" and (job := self._jobs.get(batch.id)):
                job.cancel()
        if time.monotonic() >= self._next_expiry:
            await self.files.expire()
            await self._records.expire()
            self._next_expiry = time.monotonic() + _EXPIRE_AFTER

    async def stop(self) -> None:
        """At once: lines that are cut short run again at the next start."""
        self._stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def open(self, *, create: bool = False) -> bool:
        """False if nothing was ever stored. Comes before any other use."""
        async with self._opening:
            if not self._is_open and (create or self.database.exists()):
                await self.files.recover()
                unfinished = await self._records.unfinished()
                self.resumed = [batch.id for batch in unfinished if self._can_resume(batch)]
                self._is_open = True
        return self._is_open

    async def create(self, tenant: str, request: Json, output_lifetime: int) -> Json:
        async def store_and_launch() -> Batch:
            models = served_names(self._endpoints.gateway)
            batch = await self._records.create(tenant, request, output_lifetime, models)
            self._launch(batch)
            return batch

        await self.files.quota.check(tenant, 1)
        batch = await asyncio.shield(store_and_launch())  # the client may leave between the two
        return await self.get(tenant, batch.id)

    async def get(self, tenant: str, batch_id: str) -> Json:
        return self._with_obstacle(await self._records.get(tenant, batch_id))

    async def page(self, tenant: str, after: str | None, limit: int) -> list[Json]:
        return list(map(self._with_obstacle, await self._records.page(tenant, after, limit)))

    async def cancel(self, tenant: str, batch_id: str) -> Json:
        async def store_and_tell() -> str:
            running = ("validating", "in_progress")
            status = await self._records.advance(tenant, batch_id, running, "cancelling")
            if status == "cancelling" and (job := self._jobs.get(batch_id)):
                job.cancel()
            return status

        status = await asyncio.shield(store_and_tell())
        if status not in ("cancelling", "cancelled"):
            message = f"The batch cannot be cancelled: its status is {status}."
            raise ApiError(409, message, code="batch_ended", headers={"x-should-retry": "false"})
        return await self.get(tenant, batch_id)

    def _can_resume(self, batch: Batch) -> bool:
        gateway = self._endpoints.gateway
        if batch.model not in served_names(gateway) or not gateway.keys.named(batch.tenant):
            return False
        with self.database.folder.lock_for(batch.id) as lock:
            return lock.try_acquire()

    def _launch(self, batch: Batch) -> None:
        if self._stopped or batch.id in self._jobs:
            return
        turn, scanning = self._turns[batch.tenant], self._scanning[batch.tenant]
        job = Job(batch, self._endpoints, self.files, self._records, turn, scanning)
        self._jobs[batch.id] = job
        task = asyncio.create_task(job.run(), context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._jobs.pop(batch.id))

    def _with_obstacle(self, document: Json) -> Json:
        job = self._jobs.get(document["id"])
        if job and job.obstacle:
            waiting = LineError(job.obstacle.code or "waiting", str(job.obstacle)).describe(None)
            earlier = document["errors"]["data"] if document["errors"] else []
            document["errors"] = {"object": "list", "data": [waiting, *earlier]}
        return document
