"""The engine as the gateway sees it, whichever process its core is in."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Self

from headrace.engine.cache.events import CacheEvent
from headrace.engine.core import messages
from headrace.engine.core.validation import Validator
from headrace.engine.errors import AbortedError, InvalidRequestError
from headrace.engine.frontend.adapters import Adapters
from headrace.engine.frontend.generation import Generation, Observer
from headrace.engine.frontend.router import OutputRouter
from headrace.engine.frontend.sessions import Sessions
from headrace.engine.info import Stats
from headrace.engine.inputs import Caller, Prompt
from headrace.engine.options import EngineOptions
from headrace.engine.params import SamplingParams
from headrace.engine.transport.client import EngineClient

PromptLike = str | Sequence[int] | Prompt

ANYONE = Caller()
DEFAULT_PARAMS = SamplingParams()
_LONG_TEXT = 2000  # characters; more are tokenized off the event loop


class AsyncEngine:
    def __init__(self, client: EngineClient, options: EngineOptions) -> None:
        self.client = client
        self.options = options
        self.info = client.description.info
        self.limits = client.description.limits
        self.backend = client.description.backend
        self.drafter = client.description.drafter
        self.warnings = client.description.warnings
        self.tokenizer = client.tokenizer
        self._validator = Validator(self.info, self.limits, options.max_logprobs)
        self._router = OutputRouter(client)
        self.adapters = Adapters(client)
        self.sessions = Sessions(client, self._router)

    async def submit(
        self,
        prompts: str | Sequence[PromptLike],
        params: SamplingParams = DEFAULT_PARAMS,
        caller: Caller = ANYONE,
    ) -> Generation:
        """Start generating, or raise `InvalidRequestError` or `OverloadedError` at once."""
        validator = self._validator
        validator.check_params(params)
        output = 1 if params.max_tokens is None else params.max_tokens
        fitted = [
            validator.fit_prompt(prompt, params.truncate_prompt_tokens, output)
            for prompt in await self.tokenize(prompts)
        ]
        max_tokens = [validator.max_tokens(params, len(prompt.token_ids)) for prompt in fitted]
        return await self._start(fitted, max_tokens, params, caller)

    async def submit_embedding(
        self,
        prompts: str | Sequence[PromptLike],
        caller: Caller = ANYONE,
        *,
        truncate_prompt_tokens: int | None = None,
        param: str = "prompt",
        adapter: str | None = None,
    ) -> Generation:
        """As `submit`. Each result's `prompt.embedding` holds the vector. Errors name `param`."""
        params = SamplingParams(
            max_tokens=0, truncate_prompt_tokens=truncate_prompt_tokens, adapter=adapter
        )
        fitted = [
            self._validator.fit_prompt(prompt, truncate_prompt_tokens, 0, param)
            for prompt in await self.tokenize(prompts, param)
        ]
        return await self._start(fitted, [0] * len(fitted), params, caller, embeds=True)

    async def check_capacity(self, caller: Caller = ANYONE) -> None:
        """Raise `OverloadedError` if even the least request would be refused: a cheap gate."""
        stats = self.stats()
        if stats.waiting or stats.running >= self.limits.max_num_seqs:
            await self.client.call(messages.CheckCapacity(caller))

    async def prepare_grammars(self) -> None:
        """Do now what would otherwise stall every stream when the first grammar comes."""
        await self.client.call(messages.PrepareGrammars())

    def fault(self) -> str | None:
        """Why the engine is dead or stuck; None while it is well. Safe from any thread."""
        return self.client.fault()

    def stats(self) -> Stats:
        return self.client.stats()

    def observe(self, observer: Observer) -> None:
        self._router.observers.append(observer)

    def watch_cache(self, listener: Callable[[CacheEvent], None]) -> Callable[[], None]:
        """Hear of every tenant's blocks as they enter and leave the prefix cache.

        The listener must be quick and must not raise. Returns the function that ends the watch.
        """
        listeners = self._router.cache_listeners

        def unwatch() -> None:
            listeners.remove(listener)
            self.client.notify(messages.WatchCache(bool(listeners)))

        listeners.append(listener)
        self.client.notify(messages.WatchCache(wanted=True))
        return unwatch

    def flush_cache(self, tenant: str = "") -> None:
        self.client.notify(messages.FlushCache(tenant))

    async def cache_flushed(self, tenant: str = "") -> None:
        """Wait until `flush_cache` has cleared every tier. Raises if files had to be left."""
        await self.client.call(messages.WaitFlushed(tenant))

    async def offer_blocks(self, prompt: Prompt, tenant: str = "") -> str:
        """On a prefill worker, once the prompt has run: a decode worker's `Caller.kv_ticket`."""
        return await self.client.call(messages.OfferBlocks(tenant, prompt))

    async def idle(self) -> None:
        """Wait until nothing is running or waiting, and every step and every copy has ended."""
        await self.client.call(messages.WaitIdle())

    def close(self) -> None:
        """Abort all work, and refuse any more."""
        self._router.end_all(AbortedError("the engine was closed"))
        self.client.notify(messages.Close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _start(
        self,
        prompts: list[Prompt],
        max_tokens: list[int],
        params: SamplingParams,
        caller: Caller,
        *,
        embeds: bool = False,
    ) -> Generation:
        ids = [list(prompt.token_ids) for prompt in prompts]
        plain = [Prompt(own, prompt.images) for own, prompt in zip(ids, prompts, strict=True)]
        generation = self._router.new_generation(ids, params.n, caller)
        command = messages.Submit(generation.id, plain, max_tokens, params, caller, embeds)
        await self._router.start(generation, command)
        return generation

    async def tokenize(
        self, prompts: str | Sequence[PromptLike], param: str = "prompt"
    ) -> list[Prompt]:
        def as_prompt(prompt: PromptLike) -> Prompt:
            if isinstance(prompt, str):
                return Prompt(self.tokenizer.encode(prompt, param=param) if prompt else [])
            return prompt if isinstance(prompt, Prompt) else Prompt(prompt)

        listed = [prompts] if isinstance(prompts, str) else prompts
        if not listed:
            raise InvalidRequestError(f"there must be at least one {param}", param)
        if any(isinstance(prompt, int) for prompt in listed):
            raise InvalidRequestError(f"token ids go in a list for each {param}: [[1, 2]]", param)
        if sum(len(prompt) for prompt in listed if isinstance(prompt, str)) > _LONG_TEXT:
            return await asyncio.to_thread(lambda: [as_prompt(prompt) for prompt in listed])
        return [as_prompt(prompt) for prompt in listed]
