"""Runs the items of a blocking call: a few batches' worth at a time, and none refused for load."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tqdm.auto import tqdm

from headrace.engine.errors import InvalidRequestError, OverloadedError

T = TypeVar("T")

_QUIET_SECONDS = 2.0  # a call that ends sooner shows no progress bar
_LONGEST_PAUSE = 0.5  # seconds before a refused item asks again


@contextmanager
def blaming(name: str, index: int) -> Iterator[None]:
    """An invalid request's message says which item of the argument `name` it is about."""
    try:
        yield
    except InvalidRequestError as error:
        error.args = (f"{name}[{index}]: {error}",)
        raise


async def run_items(
    name: str,
    items: Sequence[Callable[[], Awaitable[T]]],
    at_once: int,
    progress: bool | None,
) -> list[T]:
    """The results in order. One item's failure cancels the others."""
    results: dict[int, T] = {}
    pending = iter(enumerate(items))

    async def work(bar: tqdm) -> None:
        for index, item in pending:
            with blaming(name, index):
                results[index] = await _until_served(item)
            bar.update()

    hidden = None if progress is None else not progress  # None: unless somebody is watching
    delay = 0.0 if progress else _QUIET_SECONDS
    with tqdm(total=len(items), desc=name, disable=hidden, delay=delay) as bar:
        workers = [asyncio.create_task(work(bar)) for _ in range(min(at_once, len(items)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
    return [results[index] for index in range(len(items))]


async def _until_served(item: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await item()
        except OverloadedError as refusal:
            if refusal.reason == "cache_full":  # waiting would not help
                raise
            await asyncio.sleep(min(refusal.retry_after, _LONGEST_PAUSE))
