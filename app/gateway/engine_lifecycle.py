"""Starts and ends the process of one model of a pool, and notes how that went."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from headrace.app.gateway.residence import Residence
from headrace.app.settings import Settings
from headrace.engine.errors import GenerationError
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.tiers.disk_files import FOLDER, delete_blocks
from headrace.engine.transport.process import ProcessClient

logger = logging.getLogger("headrace")

_LONGEST_BACKOFF = 60.0  # seconds
_SAVING_SECONDS = 10.0  # for the disk tier's last writes
_POLL = 0.02  # seconds


class EngineLifecycle:
    def __init__(self, start_engine: Callable[[Settings], ProcessClient]) -> None:
        self.closed = False
        self._start_engine = start_engine

    def load_now(self, residence: Residence) -> None:
        """Blocks, and raises. The model is ready once it is connected."""
        began = time.monotonic()
        self._attach(residence)
        residence.note_loaded(began, time.monotonic())

    async def connect(self, residence: Residence) -> None:
        def on_stop_signal() -> None:
            residence.signalled = residence.state == "loaded"

        await residence.model.start(on_stop_signal)

    async def load(self, residence: Residence) -> bool:
        """Returns whether that succeeded. If not, its process is still to be ended."""
        model, began = residence.model, time.monotonic()
        try:
            async with asyncio.timeout(model.settings.step_timeout + 10 * residence.load_seconds):
                await asyncio.to_thread(self._attach, residence)
                await self.connect(residence)
        except Exception as error:  # no model may keep the others from serving
            residence.failures += 1
            _note_failure(residence, "a model could not be loaded", str(error) or repr(error))
            return False
        residence.note_loaded(began, now := time.monotonic())
        fields = {"model": model.name, "seconds": round(now - began, 2)}
        logger.info("model loaded", extra={"fields": fields})
        return True

    def has_failed(self, residence: Residence) -> bool:
        """Says whether its engine is dead or stuck. If so, it must be unloaded at once."""
        if residence.state != "loaded" or not (fault := residence.model.engine.fault()):
            return False
        if time.monotonic() - residence.since > _LONGEST_BACKOFF:
            residence.failures = 0
        _note_failure(residence, "a model's engine has stopped", fault)
        residence.failures += 1  # only now, so that a first fault brings no wait
        return True

    async def unload(self, residence: Residence, *, is_well: bool) -> None:
        if is_well:
            residence.failures = 0
            with suppress(TimeoutError, GenerationError):
                await asyncio.wait_for(residence.model.engine.idle(), _SAVING_SECONDS)
            logger.info("model unloaded", extra={"fields": {"model": residence.model.name}})
        if client := residence.client:
            client.kill()
            await asyncio.to_thread(client.shut_down)
        residence.client, residence.state = None, "unloaded"
        residence.holders.clear()

    async def flush_cache(self, residence: Residence, tenant: str) -> None:
        """Clears a tenant's blocks through the engine, or from its files if it has none."""
        model = residence.model
        while True:
            if residence.state == "unloaded":
                loads = model.loads
                await asyncio.to_thread(_delete_files, model.settings, tenant)
                if model.loads == loads:
                    return
            elif residence.state == "loaded":
                engine = model.engine
                engine.flush_cache(tenant)
                try:
                    await engine.cache_flushed(tenant)
                    return
                except GenerationError:
                    if self.closed or not engine.fault():  # else it went meanwhile
                        raise
            await asyncio.sleep(_POLL)

    def _attach(self, residence: Residence) -> None:
        model = residence.model
        residence.client = client = self._start_engine(model.settings)
        if self.closed:  # too late for the pool to have seen it
            client.kill()
        model.attach(AsyncEngine(client.wait_until_loaded(), model.settings))


def _note_failure(residence: Residence, message: str, cause: str) -> None:
    logger.error(message, extra={"fields": {"model": residence.model.name, "cause": cause}})
    if residence.failures:
        backoff = min(2.0 ** min(residence.failures, 10), _LONGEST_BACKOFF)
        residence.retry_at, residence.booked_until = time.monotonic() + backoff, 0.0


def _delete_files(settings: Settings, tenant: str) -> None:
    try:
        if settings.kv_cache_dir:
            delete_blocks(settings.kv_cache_dir.expanduser() / FOLDER, tenant)
    except OSError as error:
        raise GenerationError(
            f"the cache's files could not be deleted: {error.strerror}"
        ) from error
