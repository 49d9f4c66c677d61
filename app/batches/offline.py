"""A batch from one file to another, with no server. Its progress is kept beside the output."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from headrace.app.batches.endpoints import URLS, Endpoints
from headrace.app.batches.ledger import Ledger, Tally
from headrace.app.batches.lines import Answer, Json, scan
from headrace.app.batches.runner import LineRunner
from headrace.app.batches.schema import FORMAT
from headrace.app.batches.weights import WEIGHTS_CHANGED, WeightsGuard
from headrace.app.errors import ApiError
from headrace.app.gateway.gateway import Gateway
from headrace.app.openai.responses.service import ResponseService
from headrace.app.settings import Settings
from headrace.app.storage.data_dir import DataDir, storage_errors, sync_folder
from headrace.app.storage.database import Database
from headrace.app.storage.quota import StorageQuota
from headrace.engine.errors import StartupError


class OfflineBatch:
    def __init__(
        self, source: Path, target: Path, settings: Settings, models: Sequence[Settings]
    ) -> None:
        self._source = source
        self._target = target.resolve()
        self._settings, self._models = settings, models or [settings]
        self.folder = DataDir(self._target.with_name(f"{self._target.name}.progress"), shared=False)
        self._database = Database(self.folder, FORMAT)
        self._ledger = Ledger(self._database, self._identify())

    async def prepare(self) -> list[Json]:
        """Read the input, unless an earlier run has. Returns the first of its bad lines."""
        if await self._ledger.has_company():
            raise StartupError(
                f"{self.folder.path} holds the progress of another input or model: "
                "delete it to start again, or choose another output file"
            )
        if (await self.tally()).scanned:
            return []
        with storage_errors(), self._source.open("rb") as file:
            return await self._ledger.fill(scan(file, URLS, self._settings))

    async def tally(self) -> Tally:
        return await self._ledger.tally()

    async def run(self, gateway: Gateway, on_stored: Callable[[int], object]) -> None:
        async def store(answers: list[Answer]) -> None:
            await self._ledger.record(answers)
            on_stored(len(answers))

        responses = ResponseService(gateway, self.folder, StorageQuota(0))
        endpoints = Endpoints(gateway, responses)
        weights = WeightsGuard(gateway, endpoints.digests, self._ledger)
        runner = LineRunner(endpoints, gateway.keys.anonymous, weights, store)
        try:
            await weights.begin(None)
            if obstacle := await runner.run(self._ledger, self._source):
                raise obstacle
        except ApiError as error:
            if error.code != WEIGHTS_CHANGED:
                raise
            raise StartupError(f"{error} To start again, delete {self.folder.path}.") from None
        finally:
            await responses.close()

    async def finish(self) -> None:
        """The output appears whole, and only then does the progress go."""
        draft = self.folder.path / "output"
        with storage_errors():
            with draft.open("wb") as file:
                await self._ledger.export(file, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._target)
            sync_folder(self._target.parent)
        await self.discard()

    async def close(self) -> None:
        await self._database.close()
        self.folder.release()

    async def discard(self) -> None:
        await self.close()
        await asyncio.to_thread(shutil.rmtree, self.folder.path, ignore_errors=True)

    def _identify(self) -> str:
        """Answers carry over only to the same input and the same model."""
        source, target = self._source, self._target
        try:
            if source.exists() and not source.is_file():
                raise StartupError(f"{source} is not a plain file, which is needed to resume")
            if target.exists() and not target.is_file():
                raise StartupError(f"the output {target} is not a plain file")
            if target.exists() and target.samefile(source):
                raise StartupError("the output would overwrite the input")
            with source.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None
        for settings in self._models:
            digest.update(os.fsencode(settings.model))
            if adapters := settings.lora_modules:
                digest.update(os.fsencode(repr(sorted(adapters.items()))))
        return digest.hexdigest()[:32]
