"""The LoRA adapters that requests can name, and loading and unloading them as the engine runs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from headrace.engine.checkpoints.adapters.adapter import Adapter, AdapterReader
from headrace.engine.checkpoints.adapters.files import locate, locate_within
from headrace.engine.checkpoints.hub import Repository
from headrace.engine.core.adapter_startup import AdapterPlan, as_startup_error
from headrace.engine.core.messages import LoadAdapter
from headrace.engine.errors import AdapterError, AdapterNotFoundError, StartupError
from headrace.engine.info import AdapterInfo
from headrace.engine.models.base import Model
from headrace.engine.models.loader import read_head
from headrace.engine.models.lora_targets import module_shapes

_MOST_ADAPTERS = 4096
_LONGEST_NAME = 256


class AdapterRegistry:
    """Keeps every adapter in the host's memory. Names with the same contents share one."""

    def __init__(self, plan: AdapterPlan, model: Model) -> None:
        self._options = options = plan.options
        self._reader = AdapterReader(
            shapes=module_shapes(model.lora_targets),
            unused=model.unused_modules,
            most_rank=options.max_lora_rank or 0,
            text_only=model.info.vision is None,
            read_head=partial(read_head, replace(options, model=str(model.info.folder))),
        )
        self._by_digest: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        self._by_name: dict[str, Adapter] = {}
        self._reading = asyncio.Lock()
        self._served: Adapter | None = None
        self.at_start: list[AdapterInfo] = []
        if plan.served:
            with as_startup_error(plan.served[0]):
                self._served = self._shared(self._reader.read(plan.served[1]))
        for name, files in plan.named.items():
            with as_startup_error(name):
                self._check_name(name, may_replace=False)
                source = str((options.lora_modules or {})[name])
                self.at_start.append(self._add(name, source, self._reader.read(files)))

    def find(self, name: str | None) -> Adapter | None:
        """Returns the adapter of this name. None names the served model, which may be one too."""
        if name is None:
            return self._served
        if name not in self._by_name:
            raise AdapterNotFoundError(name)
        return self._by_name[name]

    async def load(self, command: LoadAdapter) -> AdapterInfo:
        """Reads an adapter and gives it a name. If that fails, one that it was to replace stays."""
        if not self._options.enable_lora:
            raise AdapterError("adapters need an engine that was started with enable_lora")
        async with self._reading:
            # A thread of its own, so that the OpenMP pool which torch gives it goes with it.
            thread = ThreadPoolExecutor(1, "headrace-adapter")
            try:
                self._check_name(command.name, may_replace=command.replace)
                adapter = await asyncio.wrap_future(thread.submit(self._read, command.path))
            except (AdapterError, StartupError) as error:
                raise AdapterError(f"the adapter cannot be loaded: {error}") from None
            finally:
                thread.shutdown(wait=False)
            return self._add(command.name, command.path, adapter)

    def unload(self, name: str) -> None:
        """Forgets an adapter's name. The requests and sessions that have the adapter keep it."""
        if self._by_name.pop(name, None) is None:
            raise AdapterNotFoundError(name)

    def _read(self, path: str) -> Adapter:
        if root := self._options.lora_dir:
            return self._reader.read(locate_within(Path(root), path))
        return self._reader.read(locate(Repository(path, cache=self._options.download_dir)))

    def _check_name(self, name: str, *, may_replace: bool) -> None:
        # Metrics list the names with commas between.
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or "," in name:
            raise AdapterError(f"a name has 1 to {_LONGEST_NAME} printable characters, no commas")
        if name in self._by_name and not may_replace:
            raise AdapterError(f"{name!r} is already loaded; ask to replace it in place")
        if name not in self._by_name and len(self._by_name) >= _MOST_ADAPTERS:
            raise AdapterError(f"there are already {_MOST_ADAPTERS} adapters")

    def _add(self, name: str, source: str, adapter: Adapter) -> AdapterInfo:
        self._by_name[name] = self._shared(adapter)
        return AdapterInfo(name, source, adapter.digest)

    def _shared(self, adapter: Adapter) -> Adapter:
        return self._by_digest.setdefault(adapter.digest, adapter)
