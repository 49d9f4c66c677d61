"""The engine in the caller's process, with blocking calls that any thread can make."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from headrace.engine.backends.batch import Floats
from headrace.engine.core.engine_core import EngineCore
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.arguments import (
    check_text,
    read_items,
    read_params,
    read_prompt,
    read_prompts,
)
from headrace.engine.frontend.async_engine import ANYONE, DEFAULT_PARAMS, AsyncEngine, PromptLike
from headrace.engine.frontend.loop_thread import LoopThread
from headrace.engine.frontend.offline import blaming, run_items
from headrace.engine.frontend.scoring import Pair, pair_prompts, pair_scores
from headrace.engine.frontend.truncation import keep_start
from headrace.engine.inputs import Caller, Prompt
from headrace.engine.models.base import Model
from headrace.engine.options import DEFAULT_MODEL, EngineOptions
from headrace.engine.outputs import Output, Result
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.cost import CostModel
from headrace.engine.transport.local import LocalClient

T = TypeVar("T")


class RankedDocument(NamedTuple):
    position: int  # among the documents that were given
    text: str
    score: float


class Engine(AsyncEngine):
    """Loads a model, from a hub id or a folder, and generates from it in one continuous batch.

    The keyword arguments are the fields of `EngineOptions`. The methods defined here work from
    any number of threads and event loops. The inherited ones take one event loop at a time.
    """

    def __init__(
        self, model: str | Model = DEFAULT_MODEL, *, cost: CostModel | None = None, **options: Any
    ) -> None:
        loaded = model if isinstance(model, Model) else None
        settled = EngineOptions(model=str(loaded.info.folder if loaded else model), **options)
        self.core = EngineCore(settled, loaded, cost)
        super().__init__(LocalClient(self.core), settled)
        self._thread: LoopThread | None = None
        self._starting = threading.Lock()

    def generate(
        self,
        prompts: str | Iterable[PromptLike],
        params: SamplingParams | Iterable[SamplingParams] = DEFAULT_PARAMS,
        *,
        progress: bool | None = None,
    ) -> list[Result]:
        """Run a batch to its end, blocking. Returns a result for each prompt, in order."""

        async def run(index: int, prompt: Prompt, params: SamplingParams) -> Result:
            (result,) = await (await self.submit([prompt], params)).results()
            for output in result.outputs:
                output.index += index * params.n
            return result

        listed, items = read_prompts(prompts, "prompts"), []
        for index, own in enumerate(read_params(params, len(listed))):
            with blaming("prompts", index):  # all of them, before any work is done
                self._validator.check_params(own)
                output = 1 if own.max_tokens is None else own.max_tokens
                prompt = self._fit(listed[index], own.truncate_prompt_tokens, output)
            items.append(partial(run, index, prompt, own))
        return self._run_items("prompts", items, progress)

    def embed(
        self,
        texts: str | Iterable[PromptLike],
        *,
        truncate_prompt_tokens: int | None = None,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[Floats]:
        """A float32 vector for each text, blocking."""

        async def run(prompt: Prompt) -> Floats:
            (result,) = await (await self.submit_embedding([prompt], adapter=adapter)).results()
            return cast(Floats, result.prompt.embedding)

        if self.info.classifier:
            raise InvalidRequestError("this model gives scores, not embeddings", "model")
        most = SamplingParams(truncate_prompt_tokens=truncate_prompt_tokens).truncate_prompt_tokens
        items = []
        for index, text in enumerate(read_prompts(texts, "texts")):
            with blaming("texts", index):
                prompted = self.info.default_prompt + text if isinstance(text, str) else text
                token_ids = self._encode(prompted).token_ids
                kept = keep_start(self, token_ids, most)
                items.append(partial(run, self._fit(Prompt(kept), None, 0)))
        return self._run_items("texts", items, progress)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate_prompt_tokens: int | None = -1,
        chat_template: str | None = None,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[RankedDocument]:
        """The documents with their scores, the most relevant first, blocking."""

        async def run(pair: Pair, prompts: list[list[int]]) -> float:
            generation = await self.submit_embedding(prompts, param="documents", adapter=adapter)
            await generation.results()
            return pair_scores(self.info, [pair], generation)[0]

        most = SamplingParams(truncate_prompt_tokens=truncate_prompt_tokens).truncate_prompt_tokens
        listed, items = read_items(documents, "documents", "documents"), []
        check_text(query, "query")
        for index, document in enumerate(listed):
            with blaming("documents", index):
                pair = query, check_text(document, "documents")
                prompts = pair_prompts(self, [pair], most, chat_template=chat_template)
                items.append(partial(run, pair, prompts))
        scores = self._run_items("documents", items, progress)
        ranked = map(RankedDocument, range(len(listed)), listed, scores)
        return sorted(ranked, key=lambda document: -document.score)

    async def stream(
        self, prompt: PromptLike, params: SamplingParams = DEFAULT_PARAMS, caller: Caller = ANYONE
    ) -> AsyncIterator[Output]:
        """Yield pieces of the prompt's choices as they come. Closing the iterator aborts."""
        checked, (own,) = read_prompt(prompt), read_params([params], 1)

        async def outputs() -> AsyncGenerator[Output, None]:
            async with await self.submit([checked], own, caller) as generation:
                async for output in generation:
                    yield output

        async with aclosing(self._loop_thread().relay(outputs())) as relayed:
            async for output in relayed:
                yield output

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, replace: bool = False
    ) -> None:
        """Load a LoRA adapter from a folder or a hub id, blocking. It needs `enable_lora`."""
        self._loop_thread().run(self.adapters.load(name, path, replace=replace))

    def unload_adapter(self, name: str) -> None:
        """Requests that are using it go on."""
        self._loop_thread().run(self.adapters.unload(name))

    def close(self) -> None:
        """Abort all work, and refuse any more."""
        close = super().close

        async def on_the_loop() -> None:
            close()

        if self._thread:
            self._thread.run(on_the_loop())
        else:
            close()

    def _encode(self, prompt: str | Prompt) -> Prompt:
        if isinstance(prompt, str):
            return Prompt(self.tokenizer.encode(prompt) if prompt else [])
        return prompt

    def _fit(self, prompt: str | Prompt, truncate: int | None, output: int) -> Prompt:
        return self._validator.fit_prompt(self._encode(prompt), truncate, output)

    def _run_items(
        self, name: str, items: Sequence[Callable[[], Awaitable[T]]], progress: bool | None
    ) -> list[T]:
        async def run() -> list[T]:
            results = await run_items(name, items, 2 * self.limits.max_num_seqs, progress)
            # A step that ran ahead may be in flight, and the program may be about to exit.
            core = self.core
            while core.loop.has_steps and not core.outputs.generations and not self.fault():
                await asyncio.sleep(0.001)
            return results

        return self._loop_thread().run(run())

    def _loop_thread(self) -> LoopThread:
        with self._starting:
            self._thread = self._thread or LoopThread()
            return self._thread
