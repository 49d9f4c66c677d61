"""Keeps one batch from being answered by two sets of weights, or failed for want of an adapter."""

import asyncio
import hashlib
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from headrace.app.batches.ledger import Ledger
from headrace.app.batches.schema import ANY_ADAPTER
from headrace.app.errors import ApiError
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.served_model import Job, ServedModel
from headrace.engine.checkpoints.gguf.naming import splits_of
from headrace.engine.checkpoints.hub import weight_files

WEIGHTS_CHANGED = "weights_changed"

_BASE = ""  # stands for a server's only model, whichever name it is served under
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")  # if MODEL is an adapter


class CheckpointDigest:
    """Hashes a model's weights when first asked. Make it as soon as they have been loaded.

    If they are loaded again from files that have changed, it hashes those.
    """

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._loaded = self._stamps()
        self._hashing: asyncio.Task[str] | None = None
        model.on_attach.append(self._note_files)

    async def get(self) -> str:
        if not self._model.is_loaded:  # so the files as they are now will answer
            self._note_files()
        self._hashing = self._hashing or asyncio.create_task(asyncio.to_thread(self._hash))
        return await asyncio.shield(self._hashing)

    def _note_files(self) -> None:
        if (stamps := self._stamps()) != self._loaded:
            self._loaded, self._hashing = stamps, None

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        place = self._model.info.folder
        if place.is_dir():
            files = [place / name for name in ("config.json", *weight_files(place))]
        else:
            files = [place.with_name(name) for name in splits_of(place.name)]
        files += [Path(self._model.settings.model, name) for name in _ADAPTER_FILES]
        return {file: stamp for file in files if (stamp := _stamp(file))}

    def _hash(self) -> str:
        whole = xxh3_128()
        with suppress(OSError):
            for path in self._loaded:
                with path.open("rb") as file:
                    whole.update(hashlib.file_digest(file, xxh3_128).digest())
            if all(_stamp(path) == stamp for path, stamp in self._loaded.items()):
                return whole.hexdigest()
        return uuid.uuid4().hex  # the files are not what was loaded, so no other process matches


class WeightsGuard:
    """Records which weights answer a batch's lines, and holds back a line that lacks them."""

    def __init__(
        self, gateway: Gateway, digests: Mapping[ServedModel, CheckpointDigest], ledger: Ledger
    ) -> None:
        self._gateway = gateway
        self._digests = digests
        self._ledger = ledger
        self._pins: dict[str, str | None] = {}  # None: it was served, and has not answered yet

    async def begin(self, name: str | None) -> None:
        """Reads what earlier runs recorded, and raises if the batch's model has changed since."""
        self._pins = await self._ledger.pins()
        await self.check(name, "generate")
        model = self._gateway.models.find(name)
        for key in (_BASE, model.name):  # it may have begun on a server with more models, or fewer
            if self._pins.get(key):
                await self._match(key, await self._digests[model].get())

    async def check(self, name: str | None, job: Job) -> None:
        """Raises an `ApiError` if a line whose `model` is `name` must wait."""
        gateway, pins = self._gateway, self._pins
        if new := dict.fromkeys(served_names(gateway) - pins.keys()):
            pins |= new
            await self._ledger.pin(new)
        try:
            model = gateway.models.find(name, job)
        except ApiError:
            may_load = any(model.settings.lora_dir for model in gateway.models)
            if name in pins or (ANY_ADAPTER in pins and may_load):
                raise
            return  # this batch never had it, so the line gets its route's 404
        base = model.name if gateway.models.is_pool else _BASE
        await self._match(base, await self._digests[model].get())
        if name and (adapter := model.adapters.get(name)) and adapter.digest:
            await self._match(name, adapter.digest.hex())

    async def _match(self, name: str, digest: str) -> None:
        if self._pins.get(name) is None:
            self._pins[name] = digest
            await self._ledger.pin({name: digest})
        elif self._pins[name] != digest:
            name = name or self._gateway.models.find(None).name
            message = (
                f"The weights of {name!r} are not those that "
                "answered this batch's earlier lines. It goes on once they are served again."
            )
            raise ApiError(409, message, code=WEIGHTS_CHANGED)


def served_names(gateway: Gateway) -> set[str]:
    """Returns every name that a line's `model` can have now."""
    return {name for m in gateway.models for name in (*m.names, *m.adapters)}


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
