"""What every protocol shares: the models, the keys, the metrics, and the open requests."""

import asyncio
import time

from headrace.app.gateway.catalog import Catalog
from headrace.app.gateway.keys import Keyring
from headrace.app.settings import Settings
from headrace.app.telemetry.metrics import Metrics
from headrace.app.telemetry.record import RequestRecord
from headrace.app.telemetry.tracing import Tracing

_DRAIN_POLL = 0.02  # seconds


class Gateway:
    def __init__(
        self, models: Catalog, settings: Settings, keys: Keyring, tracing: Tracing | None = None
    ) -> None:
        self.models = models
        self.settings = settings
        self.keys = keys
        self.tracing = tracing
        self.started_at = time.time()
        self.metrics = Metrics(
            list(models), keys.names, models.process_ids, labelled=models.is_pool
        )
        self.requests: set[RequestRecord] = set()  # admitted, and not yet closed
        self.closed = False

    @property
    def draining(self) -> bool:
        return self.models.draining

    def begin_drain(self) -> None:
        self.models.draining = True

    def fault(self) -> str | None:
        """Says why the server cannot go on, if it cannot. It is safe from any thread."""
        return self.models.fault()

    async def drain(self, timeout: float) -> None:
        """Refuse new work, and wait for the admitted. What outlasts `timeout` is aborted."""
        self.begin_drain()
        deadline = time.monotonic() + timeout
        while self.requests and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL)
        self.close()

    def close(self) -> None:
        """Abort all work. Each client is told with an error."""
        self.closed = True
        self.models.close()
