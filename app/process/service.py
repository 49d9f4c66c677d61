"""A running server: HTTP and gRPC on one event loop, from listening to drained."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterator

import uvicorn
from starlette.datastructures import State

from headrace.app.gateway.gateway import Gateway
from headrace.app.http.connection import guarded_protocol
from headrace.app.http.listener import BACKLOG
from headrace.app.process.application import create_app
from headrace.app.process.stored_state import StoredState
from headrace.engine.scheduling.executor import FairExecutor

logger = logging.getLogger("headrace")

_KEEP_ALIVE = 75  # seconds; longer than clients' and balancers', so that they close first
_FINAL_GRACE = 1  # seconds in which aborted streams can send their error
_DRAIN_POLL = 0.02  # seconds


class _HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def unsent_replies(self) -> int:
        """A route ends once its reply is in the connection's buffer, read or not."""
        connections = self.server_state.connections
        return sum(connection.transport.get_write_buffer_size() > 0 for connection in connections)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at once, and /ready must answer while we drain."""
        yield


class Service:
    def __init__(self, gateway: Gateway, listener: socket.socket) -> None:
        self.gateway = gateway
        self.port: int = listener.getsockname()[1]
        self.grpc_port: int | None = None
        self.stored = StoredState(gateway, self.port)
        self._listener = listener
        self._stopping = asyncio.Event()
        self._stop_asked = False
        self._hurried = False

    def stop(self) -> None:
        """Begin to drain; the second time, abort what is left. Call it on the event loop."""
        if self._stop_asked:
            self._hurried = True
            self.gateway.close()
        self._stop_asked = True
        self._begin_drain()

    def _begin_drain(self) -> None:
        self.gateway.begin_drain()
        self._stopping.set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        gateway, settings = self.gateway, self.gateway.settings
        asyncio.get_running_loop().set_default_executor(FairExecutor("headrace-gateway"))
        await gateway.models.start(on_stop_signal=self._begin_drain)
        state = State({"batches": self.stored.batches, "responses": self.stored.responses})
        config = uvicorn.Config(
            create_app(gateway, state),
            http=guarded_protocol(settings.client_timeout),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=_FINAL_GRACE,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        http, grpc = _HttpServer(config, on_ready), None
        if settings.grpc_port is not None:
            from headrace.app.rpc.server import start_grpc  # slow to import, and seldom wanted

            grpc = await start_grpc(gateway)
            self.grpc_port = grpc.port

        async def drain() -> None:
            await self._stopping.wait()
            await self.stored.stop()
            deadline = time.monotonic() + settings.drain_timeout
            await gateway.drain(settings.drain_timeout)
            while http.unsent_replies() and time.monotonic() < deadline and not self._hurried:
                await asyncio.sleep(_DRAIN_POLL)
            http.should_exit = True
            if grpc is not None:
                await grpc.stop(_FINAL_GRACE)

        async with self.stored, asyncio.TaskGroup() as tasks:
            tasks.create_task(drain())
            tasks.create_task(http.serve([self._listener]))
        if cut := http.unsent_replies():
            logger.warning("replies were cut off unread", extra={"fields": {"replies": cut}})
        if gateway.tracing:
            await asyncio.to_thread(gateway.tracing.close)
