"""The gRPC server, on the same event loop as HTTP."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2

from headrace.app.errors import ApiError
from headrace.app.gateway.gateway import Gateway
from headrace.app.rpc.health import HealthService
from headrace.app.rpc.interceptor import Context, Interceptor, read_metadata
from headrace.app.rpc.kv_events import KvEvents
from headrace.app.rpc.proto import sessions_pb2
from headrace.app.rpc.sessions import SessionService
from headrace.app.rpc.worker import WorkerService
from headrace.app.settings import Settings
from headrace.engine.errors import StartupError

_WORKER = vllm_engine_pb2.DESCRIPTOR.services_by_name["VllmEngine"]
_SESSIONS = sessions_pb2.DESCRIPTOR.services_by_name["Sessions"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]

_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    # Routers ping idle connections, which by default is punished by closing them.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
    "grpc.keepalive_time_ms": 60_000,  # our own pings find the clients that have vanished
}


class GrpcServer:
    def __init__(self, gateway: Gateway) -> None:
        settings = gateway.settings
        largest = {"grpc.max_receive_message_length": min(settings.max_body_bytes, 2**31 - 1)}
        self._server = grpc.aio.server(options=list((_OPTIONS | largest).items()))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host or "0.0.0.0"
        address = f"{host}:{settings.grpc_port or 0}"
        try:
            self.port = self._listen(address, settings)
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {address} for gRPC; is it in use?") from error
        self._kv_events = KvEvents()
        self._unwatch_cache: Callable[[], None] = lambda: None
        self._add_services(gateway)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float) -> None:
        """Calls that are still open after `grace` seconds are cancelled."""
        self._unwatch_cache()
        self._kv_events.close()
        await self._server.stop(grace)

    def _listen(self, address: str, settings: Settings) -> int:
        certificate = settings.ssl_certfile
        if certificate is None or not settings.grpc_tls:
            return self._server.add_insecure_port(address)
        pair = (settings.ssl_keyfile or certificate).read_bytes(), certificate.read_bytes()
        return self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))

    def _add_services(self, gateway: Gateway) -> None:
        services = [Interceptor(gateway, _SESSIONS, SessionService())]
        if not gateway.models.is_pool:  # the worker protocol has no field for a model
            services.insert(0, self._worker(gateway))
        health = HealthService(gateway, [each.name for each in services])
        probes = ["Check", "Watch"]
        services.append(Interceptor(gateway, _HEALTH, health, public=probes, polled=probes))
        self._server.add_generic_rpc_handlers([service.handler() for service in services])
        names = [*(service.name for service in services), reflection.SERVICE_NAME]
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
            _KeyedReflection(gateway, names), self._server
        )

    def _worker(self, gateway: Gateway) -> Interceptor:
        self._unwatch_cache = gateway.models.find(None).engine.watch_cache(self._kv_events.record)
        return Interceptor(
            gateway,
            _WORKER,
            WorkerService(gateway, self._kv_events),
            trusted=gateway.settings.grpc_trust_router,
            public=["HealthCheck"],
            polled=["HealthCheck", "GetLoads"],
        )


class _KeyedReflection:
    """Reflection needs a key, as /openapi.json does."""

    def __init__(self, gateway: Gateway, services: list[str]) -> None:
        self._keys = gateway.keys
        self._reflection = reflection.aio.ReflectionServicer(services)

    async def ServerReflectionInfo(self, requests: Any, context: Context) -> AsyncIterator[Any]:
        metadata = read_metadata(context)
        try:
            self._keys.authenticate(metadata)
        except ApiError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        async for reply in self._reflection.ServerReflectionInfo(requests, context):
            yield reply


async def start_grpc(gateway: Gateway) -> GrpcServer:
    server = GrpcServer(gateway)
    await server.start()
    return server
