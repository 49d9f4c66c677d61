"""What a server keeps under --data-dir, from its start to its end."""

import asyncio
import logging
from typing import Self

from headrace.app.batches.endpoints import Endpoints
from headrace.app.batches.service import BatchService
from headrace.app.gateway.gateway import Gateway
from headrace.app.openai.responses.service import ResponseService
from headrace.app.process.port_folders import PortFolders
from headrace.app.storage.data_dir import DataDir, StorageError
from headrace.app.storage.default_folder import default_folder, default_root
from headrace.app.storage.quota import StorageQuota

logger = logging.getLogger("headrace")

_LOOK_AGAIN = 1.0  # seconds; another server may add work to the folder, cancel it, or leave it


class StoredState:
    """Holds the stores, and looks after them for as long as its `async with` block lasts."""

    def __init__(self, gateway: Gateway, port: int) -> None:
        settings, self._port_folders = gateway.settings, None
        path = settings.data_dir
        if path is None and settings.storage:
            path = default_folder(gateway.keys.digests, port)
            self._port_folders = PortFolders(port, keyed=gateway.keys.required)
        self.folder = DataDir(path or default_root(), enabled=settings.storage)
        quota = StorageQuota(settings.max_stored_bytes)
        self.responses = ResponseService(gateway, self.folder, quota)
        self.batches = BatchService(Endpoints(gateway, self.responses), self.folder, quota)
        self._complaints: set[str] = set()
        self._housekeeping: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self.folder.enabled:
            await self._keep_house()
            self._housekeeping = asyncio.create_task(self._keep_house_forever())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()
        await self.batches.database.close()
        await self.responses.close()
        self.folder.release()

    async def stop(self) -> None:
        """Ends all background work at once. The next server on the folder goes on with it."""
        if self._housekeeping:
            self._housekeeping.cancel()
            await asyncio.wait([self._housekeeping])
        await asyncio.gather(self.batches.stop(), self.responses.background.stop())

    def facts(self) -> dict[str, str]:
        """Returns the ready message's lines about stored data."""
        if not self.folder.enabled:
            return {"data": "none is kept (--no-storage)"}
        facts = {
            "data": ", which cannot be used: ".join([str(self.folder.path), *self._complaints])
        }
        if resumed := self.batches.resumed:
            facts["resumed"] = ", ".join(resumed)
        if self._port_folders and (left := self._port_folders.left()):
            taker = "a server with its keys and port takes each, or name one with --data-dir"
            facts["old data"] = f"{', '.join(map(str, left))} ({taker})"
        return facts

    async def _keep_house_forever(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_AGAIN)
            await self._keep_house()

    async def _keep_house(self) -> None:
        if self._port_folders:
            await self._port_folders.move_into(self.batches.database, self.responses.database)
        complaints = set()
        for service in (self.batches, self.responses):
            try:
                await service.keep_house()
            except StorageError as error:
                complaints.add(error.cause)
            except Exception as error:  # no stored data may keep a server from serving
                complaints.add(f"reading it failed with {type(error).__name__}")
        for cause in complaints - self._complaints:
            fields = {"path": str(self.folder.path), "cause": cause}
            logger.warning("the data folder cannot be used", extra={"fields": fields})
        self._complaints = complaints
