"""An event loop in a thread of its own, which any thread and any other loop can hand work to."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine
from concurrent.futures import wait
from typing import Any, TypeVar

T = TypeVar("T")

# Seconds. A signal that comes just before a wait, or to another thread, does not end that wait.
_SIGNAL_CHECK = 0.1


class LoopThread:
    """The thread ends when this object is collected."""

    def __init__(self) -> None:
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=[loop], name="headrace-loop", daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Block until `work` is done. An interrupt, such as Ctrl-C, cancels it."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not wait([future], _SIGNAL_CHECK).done:
                pass
            return future.result()
        finally:
            future.cancel()

    async def relay(self, source: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        """Iterate on this thread, for a reader on another loop. Closing it closes `source`."""
        turn = asyncio.Lock()  # a cancelled read must have unwound before `source` is closed

        async def read() -> list[T]:
            async with turn:
                async for item in source:
                    return [item]
                return []

        async def close() -> None:
            async with turn:
                await source.aclose()

        try:
            while items := await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(read(), self._loop)
            ):
                yield items[0]
        finally:
            asyncio.run_coroutine_threadsafe(close(), self._loop)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
