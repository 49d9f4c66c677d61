"""`headrace.Engine`: the Python API, with the core in the caller's process."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headrace.engine.core.engine_core import EngineCore
from headrace.engine.frontend.async_engine import ANYONE, DEFAULT_PARAMS, AsyncEngine, PromptLike
from headrace.engine.inputs import Caller
from headrace.engine.models.base import Model
from headrace.engine.options import DEFAULT_MODEL, EngineOptions
from headrace.engine.outputs import Output, Result
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.transport.local import LocalClient


class Engine(AsyncEngine):
    """Loads a model, from a hub id or a folder, and generates from it in one continuous batch.

    The keyword arguments are the fields of `EngineOptions`. Use it from one event loop at a time.
    """

    def __init__(
        self, model: str | Model = DEFAULT_MODEL, *, cost: CostModel | None = None, **options: Any
    ) -> None:
        loaded = model if isinstance(model, Model) else None
        settled = EngineOptions(model=str(loaded.info.folder if loaded else model), **options)
        self.core = EngineCore(settled, loaded, cost)
        super().__init__(LocalClient(self.core), settled)

    def generate(
        self, prompts: str | Sequence[PromptLike], params: SamplingParams = DEFAULT_PARAMS
    ) -> list[Result]:
        """Run a batch to its end, blocking. Returns a result for each prompt, in order."""

        async def run() -> list[Result]:
            generation = await self.submit(prompts, params)
            results = await generation.results()
            await self.idle()
            return results

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run(run())
        with ThreadPoolExecutor(1) as thread:  # a notebook's event loop is running already
            return thread.submit(asyncio.run, run()).result()

    async def stream(
        self, prompt: PromptLike, params: SamplingParams = DEFAULT_PARAMS, caller: Caller = ANYONE
    ) -> AsyncIterator[Output]:
        """Yield pieces of the prompt's choices as they come. Closing the iterator aborts."""
        async with await self.submit([prompt], params, caller) as generation:
            async for output in generation:
                yield output
