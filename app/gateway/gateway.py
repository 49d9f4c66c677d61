"""What every protocol shares: the models, the keys, the metrics, and the open requests."""

import asyncio
import time

from headrace.app.errors import ApiError
from headrace.app.gateway.keys import Keyring
from headrace.app.gateway.served_model import ServedModel
from headrace.app.settings import Settings
from headrace.app.telemetry.metrics import Metrics
from headrace.app.telemetry.record import RequestRecord
from headrace.app.telemetry.tracing import Tracing
from headrace.engine.frontend.async_engine import AsyncEngine

_DRAIN_POLL = 0.02  # seconds


class Gateway:
    def __init__(
        self,
        engine: AsyncEngine,
        settings: Settings,
        keys: Keyring,
        tracing: Tracing | None = None,
    ) -> None:
        self.settings = settings
        self.keys = keys
        self.tracing = tracing
        self.default_model = ServedModel(engine, settings)  # for a request that names none
        self.models = [self.default_model]
        self.started_at = time.time()
        self.metrics = Metrics(engine, self.default_model.name, keys.names)
        self.requests: set[RequestRecord] = set()  # admitted, and not yet closed
        self.draining = False
        self.closed = False
        engine.observe(self.metrics)

    def find_model(self, name: str | None) -> ServedModel:
        """Returns the model that has this name or an adapter of this name, or raises a 404."""
        if not name:
            return self.default_model
        for model in self.models:
            if model.answers_to(name):
                return model
        served = ", ".join(repr(model.name) for model in self.models)
        message = f"The model {name!r} is not served here. This server has {served}."
        if any(model.engine.adapters.loaded for model in self.models):
            message += " /v1/models lists its adapters."
        raise ApiError(404, message, param="model", code="model_not_found")

    def fault(self) -> str | None:
        """Says why an engine is dead or stuck, if one is. It is safe from any thread."""
        return next(filter(None, (model.engine.fault() for model in self.models)), None)

    async def drain(self, timeout: float) -> None:
        """Refuse new work, and wait for the admitted. What outlasts `timeout` is aborted."""
        self.draining = True
        deadline = time.monotonic() + timeout
        while self.requests and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL)
        self.close()

    def close(self) -> None:
        """Abort all work. Each client is told with an error."""
        self.closed = True
        for model in self.models:
            model.engine.close()
