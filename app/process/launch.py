"""`headrace serve` as a process: start-up in order, signals, and the exit."""

import asyncio
import gc
import os
import signal
import sys
from typing import TYPE_CHECKING

import uvicorn

from headrace.app.gateway.keys import Keyring
from headrace.app.http.listener import bind
from headrace.app.process.announce import ready_message
from headrace.app.process.watchdog import Watchdog
from headrace.app.settings import Settings
from headrace.app.telemetry.logs import configure_logging
from headrace.app.telemetry.tracing import Tracing
from headrace.engine.errors import StartupError

if TYPE_CHECKING:
    from headrace.app.process.service import Service
    from headrace.engine.frontend.engine import Engine

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def launch(settings: Settings) -> None:
    """What can fail quickly comes before the model is loaded."""
    for number in _STOP_SIGNALS:  # nothing needs draining yet, and a load cannot be interrupted
        signal.signal(number, lambda number, _: os._exit(128 + number))
    configure_logging(settings.log_level)
    _raise_open_file_limit()
    keys = Keyring(settings.api_key, settings.keys)
    tracing = Tracing(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None
    with bind(settings) as listener:
        gc.disable()  # importing makes millions of objects, and next to no garbage
        engine = _load(settings)
        from headrace.app.gateway.gateway import Gateway
        from headrace.app.process.service import Service

        service = Service(Gateway(engine, settings, keys, tracing), listener)
        # With a log_config, merely making a Config would give uvicorn a plain-text log.
        new_loop = uvicorn.Config("", log_config=None).get_loop_factory()
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(_serve(service))


def _load(settings: Settings) -> "Engine":
    from headrace.engine.frontend.engine import Engine

    try:
        return Engine(**settings.engine_options())
    except MemoryError as error:
        raise StartupError("not enough memory to load the model") from error


async def _serve(service: "Service") -> None:
    loop = asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, service.stop)

    def on_ready() -> None:
        gc.freeze()  # else each full collection would walk all of torch, and stall every stream
        gc.enable()
        Watchdog(service.gateway, loop).start()
        encoding = sys.stdout.encoding  # which may not reach to the model's name
        message = ready_message(service).encode(encoding, "backslashreplace").decode(encoding)
        print(message, flush=True)

    await service.run(on_ready)


def _raise_open_file_limit() -> None:
    """The usual 1024 would run out before the queue is full, and refusals need a socket too."""
    if sys.platform == "linux":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
