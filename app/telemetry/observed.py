"""What the metrics need of a served model."""

from typing import Protocol

from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.frontend.generation import Observer


class ObservedModel(Protocol):
    name: str
    is_loaded: bool
    loads: int
    engine: AsyncEngine  # while it is loaded

    def observe(self, observer: Observer) -> None: ...
