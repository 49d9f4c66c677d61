"""The one interface through which the frontend reaches the core."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.engine.core.messages import Command, Notice, Reply, Update
from headrace.engine.info import EngineDescription, Stats

if TYPE_CHECKING:  # it takes a second to import, and a child process should start before that
    from headrace.engine.checkpoints.tokenizer import Tokenizer


class EngineClient(ABC):
    """Commands and notices reach the core in the order in which they were sent."""

    description: EngineDescription
    tokenizer: "Tokenizer"
    process_ids: tuple[int, ...] = ()  # of the processes other than this one

    @abstractmethod
    def subscribe(self, on_update: Callable[[Update], None]) -> None:
        """`on_update` is called on the event loop."""

    @abstractmethod
    async def connect(self, on_stop_signal: Callable[[], None] | None = None) -> None:
        """Call it first, on the event loop. `on_stop_signal` hears of a SIGTERM to the engine."""

    @abstractmethod
    async def call(self, command: Command[Reply]) -> Reply: ...

    @abstractmethod
    def notify(self, notice: Notice) -> None: ...

    @abstractmethod
    def stats(self) -> Stats:
        """As of the latest update or reply, at least."""

    @abstractmethod
    def fault(self) -> str | None:
        """Why the engine is dead or stuck; None while it is well. Safe from any thread."""

    def kill(self) -> None:  # noqa: B027
        """End the engine's process, if it has one: a stuck one may not see this one leave."""
