"""`headrace run-batch` as a process: what can fail quickly first, then the engine and the lines."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop
from tqdm import tqdm

from headrace.app.batches.ledger import Tally
from headrace.app.batches.offline import OfflineBatch
from headrace.app.errors import ApiError
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Keyring
from headrace.app.process.launch import models_starting
from headrace.app.settings import Settings
from headrace.app.storage.data_dir import StorageError
from headrace.app.telemetry.logs import configure_logging
from headrace.engine.errors import StartupError

_RESUME = "Run the same command again to go on."
_LOG_INTERVAL = 10.0  # seconds between reports of progress, when they go to a file

_say = partial(print, file=sys.stderr, flush=True)


def run_batch(source: Path, target: Path, settings: Settings, models: Sequence[Settings]) -> int:
    """The exit status. A line that fails is an answer like any other."""
    batch = OfflineBatch(source, target, settings, models)
    try:
        tally = uvloop.run(_prepare(batch, source))
        if tally.completed + tally.failed < tally.total:
            _answer(batch, settings, models, tally)
        tally = uvloop.run(batch.tally())
        if tally.completed + tally.failed < tally.total:
            raise KeyboardInterrupt
        uvloop.run(batch.finish())
    except KeyboardInterrupt:
        _say(f"Stopped. {_RESUME}")
        return 128 + signal.SIGINT
    except StorageError as error:
        raise StartupError(f"cannot write to {batch.folder.path}: {error.cause}") from None
    except ApiError as error:
        raise StartupError(f"{error} {_RESUME}") from None
    finally:
        uvloop.run(batch.close())
    _say(f"{tally.completed} lines answered and {tally.failed} failed, in {target}")
    return 0


async def _prepare(batch: OfflineBatch, source: Path) -> Tally:
    for error in await batch.prepare():
        _say(f"{source}: {error['message']}")
    tally = await batch.tally()
    if not tally.total:
        await batch.discard()
        raise StartupError(f"{source} has no requests")
    return tally


def _answer(
    batch: OfflineBatch, settings: Settings, models: Sequence[Settings], tally: Tally
) -> None:
    configure_logging(settings.log_level)
    with models_starting(settings, models) as loaded:
        gateway = Gateway(loaded(), settings, Keyring())
        with tqdm(
            total=tally.total,
            initial=tally.completed + tally.failed,
            unit="line",
            mininterval=0.1 if sys.stderr.isatty() else _LOG_INTERVAL,
        ) as bar:
            uvloop.run(_run_until_stopped(batch, gateway, bar))


async def _run_until_stopped(batch: OfflineBatch, gateway: Gateway, bar: tqdm) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await gateway.models.start()
        await batch.run(gateway, bar.update)
    gateway.close()
