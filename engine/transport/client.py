"""The one interface through which the frontend reaches the core."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.engine.core.messages import Command, Notice, Reply, Update
from headrace.engine.info import EngineDescription, Stats

if TYPE_CHECKING:  # it takes a second to import, and a child process should start before that
    from headrace.engine.checkpoints.tokenizer import Tokenizer


class EngineClient(ABC):
    """Carries commands and notices to the core, in the order in which they were sent."""

    description: EngineDescription
    tokenizer: "Tokenizer"
    process_ids: tuple[int, ...] = ()  # of the processes other than this one

    @abstractmethod
    def subscribe(self, on_update: Callable[[Update], None]) -> None:
        """Has `on_update` called with each of the core's updates, on the event loop."""

    @abstractmethod
    async def connect(self, on_stop_signal: Callable[[], None] | None = None) -> None:
        """Attaches the client to the running event loop, before any other use.

        `on_stop_signal` is called if the engine's process gets a SIGTERM.
        """

    @abstractmethod
    async def call(self, command: Command[Reply]) -> Reply: ...

    @abstractmethod
    def notify(self, notice: Notice) -> None: ...

    @abstractmethod
    def stats(self) -> Stats:
        """Returns statistics that are no older than the latest update or reply."""

    @abstractmethod
    def fault(self) -> str | None:
        """Says why the engine is dead or stuck, or None if it is well. Any thread may call it."""

    def kill(self) -> None:  # noqa: B027
        """End the engine's process, if it has one: a stuck one may not see this one leave."""
