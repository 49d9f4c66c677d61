"""The caller's end of LoRA adapters: which there are, and loading and unloading them."""

import asyncio
import os

from headrace.engine.core.messages import LoadAdapter, UnloadAdapter
from headrace.engine.transport.client import EngineClient


class Adapters:
    """A change goes through even if its caller leaves, or `loaded` would differ from the core's."""

    def __init__(self, client: EngineClient) -> None:
        self.loaded = {adapter.name: adapter for adapter in client.description.adapters}
        self.slots = client.description.lora_slots  # 0: LoRA is off
        self._client = client

    async def load(self, name: str, path: str | os.PathLike[str], *, replace: bool = False) -> None:
        async def change() -> None:
            self.loaded[name] = await self._client.call(LoadAdapter(name, os.fspath(path), replace))

        await asyncio.shield(change())

    async def unload(self, name: str) -> None:
        async def change() -> None:
            await self._client.call(UnloadAdapter(name))
            del self.loaded[name]

        await asyncio.shield(change())
