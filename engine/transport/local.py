"""The core in this process, on the caller's event loop."""

from collections.abc import Callable

from headrace.engine.core.engine_core import EngineCore
from headrace.engine.core.messages import Command, Notice, Reply, Update
from headrace.engine.info import Stats
from headrace.engine.transport.client import EngineClient


class LocalClient(EngineClient):
    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.description = core.description
        self.tokenizer = core.tokenizer

    def subscribe(self, on_update: Callable[[Update], None]) -> None:
        self.core.outputs.on_update = on_update

    async def connect(self, on_stop_signal: Callable[[], None] | None = None) -> None:
        pass

    async def call(self, command: Command[Reply]) -> Reply:
        reply: Reply = await self.core.execute(command)
        return reply

    def notify(self, notice: Notice) -> None:
        self.core.notify(notice)

    def stats(self) -> Stats:
        return self.core.stats()

    def fault(self) -> str | None:
        return self.core.loop.fault()
