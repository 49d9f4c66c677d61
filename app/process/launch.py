"""`headrace serve` as a process: start-up in order, signals, and the exit."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.app.http.listener import bind
from headrace.app.http.tls import check_certificate
from headrace.app.open_files import raise_open_file_limit
from headrace.app.process.several import check_templates, engine_options, pool_starting
from headrace.app.settings import Settings
from headrace.app.telemetry.logs import configure_logging
from headrace.engine.options import EngineOptions
from headrace.engine.transport.child import ctrl_c_blocked
from headrace.engine.transport.client import EngineClient
from headrace.engine.transport.exiting import exit_now
from headrace.engine.transport.process import Launch, ProcessClient

if TYPE_CHECKING:  # the web stack is imported while the engine loads
    from headrace.app.gateway.catalog import Catalog
    from headrace.app.process.service import Service

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def launch(
    settings: Settings,
    load_model: Callable[[EngineOptions], Any] | None = None,
    models: Sequence[Settings] = (),
) -> None:
    """What can fail quickly comes before the model is loaded. `load_model` replaces the loader."""
    for number in _STOP_SIGNALS:  # nothing needs draining yet, and a load cannot be interrupted
        signal.signal(number, lambda number, _: exit_now(128 + number))
    configure_logging(settings.log_level)
    raise_open_file_limit()  # or it runs out before the queue is full, and refusals need a socket
    check_certificate(settings)
    gc.disable()  # importing makes millions of objects, and next to no garbage
    with bind(settings) as listener, models_starting(settings, models, load_model) as loaded:
        # Imported only now, while a child process imports torch on another core.
        import uvloop

        from headrace.app.gateway.keys import Keyring
        from headrace.app.telemetry.tracing import Tracing

        check_templates(settings, models)
        keys = Keyring(settings.api_key, settings.keys)
        tracing = Tracing(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None

        from headrace.app.gateway.gateway import Gateway
        from headrace.app.process.service import Service

        gateway = Gateway(loaded(), settings, keys, tracing)
        uvloop.run(_serve(Service(gateway, listener)))


@contextmanager
def models_starting(
    settings: Settings,
    models: Sequence[Settings],
    load_model: Callable[[EngineOptions], Any] | None = None,
) -> Iterator[Callable[[], "Catalog"]]:
    """Yields the function that waits until they have loaded: `models`, or else the one model."""
    if models:
        with pool_starting(settings, models) as load:
            yield load
        return
    set_up_logging = partial(configure_logging, settings.log_level)
    launch = Launch(engine_options(settings), set_up_logging, load_model)

    def catalog(loaded: Callable[[], EngineClient]) -> "Catalog":
        from headrace.app.gateway.catalog import Catalog
        from headrace.engine.frontend.async_engine import AsyncEngine

        return Catalog.of(AsyncEngine(loaded(), launch.options), settings)

    if not settings.engine_process:
        yield partial(catalog, partial(_load_here, launch))
        return
    with ctrl_c_blocked():
        client = ProcessClient(launch)
    try:
        yield partial(catalog, client.wait_until_loaded)
    finally:
        client.shut_down()


def _load_here(launch: Launch) -> EngineClient:
    from headrace.engine.core.engine_core import EngineCore
    from headrace.engine.transport.local import LocalClient

    return LocalClient(EngineCore(launch.options, launch.model()))


async def _serve(service: "Service") -> None:
    from headrace.app.process.announce import ready_message
    from headrace.app.process.watchdog import Watchdog

    loop = asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, service.stop)

    def on_ready() -> None:
        gc.freeze()  # else each full collection would walk every module, and stall every stream
        gc.enable()
        Watchdog(service.gateway, loop).start()
        encoding = sys.stdout.encoding  # which may not reach to the model's name
        message = ready_message(service).encode(encoding, "backslashreplace").decode(encoding)
        print(message, flush=True)

    await service.run(on_ready)
