"""The context of a request that no client waits for, which runs in the engine's spare capacity."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from headrace.app.errors import ApiError
from headrace.app.gateway.context import RequestContext
from headrace.app.gateway.gateway import Gateway
from headrace.app.gateway.keys import Key
from headrace.app.storage.data_dir import StorageError
from headrace.engine.frontend.generation import Generation
from headrace.engine.inputs import Caller

_RETRY_AFTER = 0.1  # seconds


class BackgroundContext(RequestContext):
    """Is never refused for load. It sets `accepted` once the engine has taken the request."""

    def __init__(
        self, gateway: Gateway, key: Key, protocol: str, route: str, accepted: asyncio.Event
    ) -> None:
        super().__init__(gateway, protocol, route, None)
        self.key, self.tenant = key, key.name
        self._accepted = accepted

    async def admit(self, priority: int = 0) -> None:
        self.meter()

    async def run(
        self, start: Callable[[Caller], Awaitable[Generation]], *args: Any, **kwargs: Any
    ) -> Generation:
        async def start_in_background(caller: Caller) -> Generation:
            generation = await start(caller)
            self._accepted.set()
            return generation

        return await super().run(start_in_background, *args, **kwargs)

    def blame(self, error: Exception) -> ApiError:
        """Returns the error as the request's answer, or raises it if a later try may succeed."""
        failure = self.fail(error)
        if failure.is_refusal or isinstance(failure, StorageError):
            raise failure from None
        if self.gateway.closed or self.gateway.fault():
            raise ApiError(503, "The engine has stopped.", code="stopped") from None
        model = self.model
        has_stopped = model.loads and (not model.is_loaded or model.engine.fault())
        if failure.status == 500 and (self.interrupted or has_stopped):
            message = "The model has been unloaded."
            raise ApiError(503, message, code="stopped", retry_after=_RETRY_AFTER) from None
        return failure

    def _caller(self, priority: int, decode_seconds: float = 0.0) -> Caller:
        return replace(super()._caller(priority, decode_seconds), background=True)
