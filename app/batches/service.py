"""A server's files and batches: opens their store when it is first needed, and runs the jobs."""

import asyncio
import logging
from collections import defaultdict
from contextvars import Context

from headrace.app.batches.endpoints import Endpoints
from headrace.app.batches.files import Files
from headrace.app.batches.job import Job
from headrace.app.batches.lines import Json, LineError
from headrace.app.batches.records import Batch, Records
from headrace.app.batches.schema import batch_database
from headrace.app.errors import ApiError
from headrace.app.storage.data_dir import DataDir, StorageError

logger = logging.getLogger("headrace")

_REOPEN_AFTER = 2.0  # seconds; the server that we replace may hold the folder while it drains
_EXPIRE_AFTER = 60.0


class BatchService:
    def __init__(self, endpoints: Endpoints, folder: DataDir) -> None:
        self._database = batch_database(folder)
        self.files = Files(self._database, endpoints.gateway.settings.max_stored_bytes)
        self._records = Records(self._database)
        self._endpoints = endpoints
        self._jobs: dict[str, Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._scanning = asyncio.Lock()
        self._opening = asyncio.Lock()
        self._is_open = self._stopped = False

    def start(self) -> None:
        """Go on with what an earlier server left."""
        self._tasks.add(asyncio.create_task(self._keep_house()))

    async def stop(self) -> None:
        """At once: lines that are cut short run again at the next start."""
        self._stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def close(self) -> None:
        await self.stop()
        await self._database.close()

    async def open(self, *, create: bool = False) -> bool:
        """False if nothing was ever stored. Comes before any other use."""
        async with self._opening:
            if not self._is_open and (create or self._database.exists()):
                await self.files.recover()
                for batch in await self._records.unfinished():
                    self._launch(batch)
                self._is_open = True
        return self._is_open

    async def create(self, tenant: str, request: Json, output_lifetime: int) -> Json:
        async def store_and_launch() -> Batch:
            batch = await self._records.create(tenant, request, output_lifetime)
            self._launch(batch)
            return batch

        if await self.files.room(tenant) <= 0:
            raise self.files.over_quota()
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

    def _launch(self, batch: Batch) -> None:
        if self._stopped:
            return
        turn = self._turns[batch.tenant]
        job = Job(batch, self._endpoints, self.files, self._records, turn, self._scanning)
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

    async def _keep_house(self) -> None:
        complaint = None
        while True:
            try:
                if await self.open():
                    await self.files.expire()
                    await self._records.expire()
                complaint = None
            except StorageError as error:
                if error.cause != complaint:
                    fields = {"path": str(self._database.folder.path), "cause": error.cause}
                    logger.warning("the data folder cannot be used", extra={"fields": fields})
                complaint = error.cause
            await asyncio.sleep(_REOPEN_AFTER if complaint else _EXPIRE_AFTER)
