"""Builds the tiers and the transfer that the options ask for, and ties them to the cache."""

import asyncio
import errno
from concurrent.futures import wait
from pathlib import Path

from headrace.engine.backends.memory import available_memory
from headrace.engine.cache.context import Context
from headrace.engine.cache.events import BlockKey
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.errors import GenerationError, StartupError
from headrace.engine.info import EngineDescription, TierStats
from headrace.engine.options import EngineOptions
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.tiers.blocks import Meter
from headrace.engine.tiers.device import DeviceCache
from headrace.engine.tiers.disk import DiskStore, file_size
from headrace.engine.tiers.host import HostStore
from headrace.engine.tiers.receiver import Receiver
from headrace.engine.tiers.restorer import Restorer
from headrace.engine.tiers.sender import Sender
from headrace.engine.tiers.tier import BlockStore, Tier
from headrace.engine.worker.runner import Runner

_GIB = 1 << 30
_CLOSING_SECONDS = 5.0  # for the writes that are still to do
_DISK_TROUBLES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # unlike a wrong path, these may pass


class TierManager:
    def __init__(
        self,
        options: EngineOptions,
        description: EngineDescription,
        runner: Runner,
        layout: CacheLayout,
        queues: SequenceQueues,
        cost: CostModel,
        fingerprint: bytes,
    ) -> None:
        self.warnings: tuple[str, ...] = ()
        io, cache, limits = runner.block_io(), queues.cache, description.limits
        self._device = device = DeviceCache(
            cache, io, layout, runner.hidden.by_block[0].nbytes, description.backend.ranks
        )
        stores = (
            self._host_store(options, io.block_bytes, limits.cache_blocks),
            self._disk_store(options, io.block_bytes, fingerprint),
        )
        self.tiers = [Tier(store, device) for store in stores if store]
        self.sender, self._receiver = None, None
        self._unsaved: list[BlockKey] = []
        self._closed = False
        if options.kv_role == "prefill":
            try:
                self.sender = Sender(options, cache, device, fingerprint)
            except StartupError:
                self.close()
                raise
        elif options.kv_role == "decode":
            self._receiver = Receiver(options.kv_transfer_secret or "", fingerprint, io.block_bytes)
        queues.restorer = self.restorer = Restorer(queues, cost, device, self.tiers, self._receiver)
        if self.tiers:
            cache.pool.on_publish, cache.on_finish = self._unsaved.append, self._refresh
            if cache.states:  # a reply's state is replaced at every block, and saved at its end
                cache.states.on_prompt_state = self._note_state

    def after_step(self) -> None:
        self.restorer.after_step()
        self._save()

    def flush(self, tenant: str) -> None:
        """Clears a tenant's blocks from every tier. The block pool must be flushed first."""
        self.restorer.flush(tenant)
        for tier in self.tiers:
            tier.clear(tenant)

    async def flushed(self, tenant: str) -> None:
        for tier in self.tiers:
            try:
                if clearing := tier.clearing(tenant):
                    await asyncio.shield(asyncio.wrap_future(clearing))
            except OSError as error:
                message = f"the cache's files could not be deleted: {error.strerror}"
                raise GenerationError(message) from error

    async def written(self) -> None:
        for tier in self.tiers:
            await asyncio.wrap_future(tier.written())

    def stats(self) -> tuple[TierStats, ...]:
        stats = [_stats(tier.meter, tier.store.used_bytes) for tier in self.tiers]
        if transfer := self.sender or self._receiver:
            stats.append(_stats(transfer.meter, 0))
        return tuple(stats)

    def close(self) -> None:
        """Finishes the writes, and frees the folder and the port for the next engine."""
        if self._closed:
            return
        self._save()
        self._closed, closing = True, [tier.close() for tier in self.tiers]
        self.tiers.clear()
        if self.sender:
            self.sender.close()
        wait(closing, _CLOSING_SECONDS)

    def _note_state(self, key: BlockKey) -> None:
        self._unsaved.extend(self._device.state_keys(key.tenant, key.digest))

    def _save(self) -> None:
        if self._unsaved:
            keys = self._unsaved[:]
            self._unsaved.clear()
            for tier in self.tiers:
                tier.save(keys)

    def _refresh(self, context: Context) -> None:
        if digests := context.hashes.digests[: context.published]:
            self._save()  # first, or its last block would count as the most recently used
            for tier in self.tiers:
                tier.refresh(context.tenant, digests)

    def _host_store(
        self, options: EngineOptions, block_bytes: int, cache_blocks: int
    ) -> BlockStore | None:
        if not (limit := int(options.kv_offload_gib * _GIB)):
            return None
        _check_holds_a_block("kv_offload_gib", limit, block_bytes)
        if limit > (free := available_memory()):
            raise StartupError(
                f"kv_offload_gib is more than the {free / _GIB:.1f} GiB that are free"
            )
        if limit // block_bytes <= cache_blocks:
            size = f"{cache_blocks * block_bytes / _GIB:.2g} GiB"
            self.warnings += (f"The host tier adds little unless it exceeds the cache's {size}.",)
        return HostStore(limit, block_bytes)

    def _disk_store(
        self, options: EngineOptions, block_bytes: int, fingerprint: bytes
    ) -> BlockStore | None:
        if options.kv_cache_dir is None:
            return None
        folder = Path(options.kv_cache_dir).expanduser()
        limit = int(options.kv_cache_dir_gib * _GIB)
        _check_holds_a_block("kv_cache_dir_gib", limit, file_size(block_bytes))
        try:
            return DiskStore(folder, limit, block_bytes, fingerprint)
        except BlockingIOError:
            raise StartupError(f"another server is using the kv_cache_dir {folder}") from None
        except OSError as error:
            cause = f"the kv_cache_dir {folder} cannot be used: {error.strerror}"
            if error.errno not in _DISK_TROUBLES:
                raise StartupError(cause) from error
            self.warnings += (f"There is no disk tier, because {cause}.",)
            return None


def _check_holds_a_block(option: str, limit: int, block_bytes: int) -> None:
    if limit < block_bytes:
        raise StartupError(f"{option} is less than one block, of {block_bytes / _GIB:.2g} GiB")


def _stats(meter: Meter, used_bytes: int) -> TierStats:
    return TierStats(meter.name, used_bytes, meter.saved, meter.restored, meter.failures)
