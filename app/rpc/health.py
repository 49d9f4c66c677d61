"""grpc.health.v1.Health, with the meaning of /ready."""

import asyncio
from collections.abc import AsyncIterator, Collection

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway

_WATCH_INTERVAL = 0.1  # seconds; a stuck engine announces nothing, so it has to be asked


def ailment(gateway: Gateway) -> str | None:
    """Why new work should go elsewhere. Load is never a reason."""
    return "the server is shutting down" if gateway.draining else gateway.fault()


class HealthService:
    def __init__(self, gateway: Gateway, services: Collection[str]) -> None:
        self._gateway = gateway
        self._services = {"", *services}

    async def Check(self, ctx: RequestContext, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._services:
            raise ApiError(404, "there is no such service")
        return self._status(request.service)

    async def Watch(
        self, ctx: RequestContext, request: HealthCheckRequest
    ) -> AsyncIterator[HealthCheckResponse]:
        return self._changes(request.service)

    async def _changes(self, service: str) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            if (status := self._status(service)) != last:
                yield (last := status)
            await asyncio.sleep(_WATCH_INTERVAL)

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if ailment(self._gateway) else "SERVING")
