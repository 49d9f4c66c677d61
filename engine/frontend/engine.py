"""The engine as its callers see it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from headrace.engine.cache.block_pool import BlockPool, CacheEvent
from headrace.engine.cache.context import Context
from headrace.engine.core.input_processor import Entry, Intake
from headrace.engine.core.loop import EngineLoop
from headrace.engine.core.output_processor import Core
from headrace.engine.core.sessions import Sessions
from headrace.engine.core.startup import assemble
from headrace.engine.decoding.speculation import Speculator
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.generation import Generation, Observer
from headrace.engine.frontend.validation import Validator
from headrace.engine.info import Stats
from headrace.engine.inputs import Caller, Prompt
from headrace.engine.models.base import Model
from headrace.engine.options import DEFAULT_MODEL, EngineOptions
from headrace.engine.outputs import Output, Result
from headrace.engine.params import SamplingParams
from headrace.engine.scheduling.admission import Admission
from headrace.engine.scheduling.queues import Seating
from headrace.engine.scheduling.scheduler import Scheduler

PromptLike = str | Sequence[int] | Prompt

_ANYONE = Caller()
_DEFAULTS = SamplingParams()
_LONG_TEXT = 2000  # characters; more are tokenized off the event loop


class Engine:
    """Loads a model, from a hub id or a folder, and generates from it in one continuous batch.

    The keyword arguments are the fields of `EngineOptions`. Use it from one event loop at a time.
    """

    def __init__(self, model: str | Model = DEFAULT_MODEL, **options: Any) -> None:
        loaded = model if isinstance(model, Model) else None
        self.options = EngineOptions(model=str(loaded.info.folder if loaded else model), **options)
        # Loading runs on the worker too: each thread that runs kernels gets its own OpenMP pool.
        worker = ThreadPoolExecutor(1, "headrace-worker")
        parts = worker.submit(assemble, self.options, loaded).result()
        self.info = parts.info
        self.limits = limits = parts.limits
        self.tokenizer = parts.tokenizer
        self.backend = parts.runner.backend
        self.warnings = parts.warnings

        self._pool = BlockPool(limits.cache_blocks, limits.block_size)
        seating = Seating(self._pool, limits.max_num_seqs)
        scheduler = Scheduler(
            seating,
            parts.cost,
            limits.max_num_batched_tokens,
            whole_prompts=not self.info.generates,
        )
        admission = Admission(scheduler, self.options.max_wait, self.options.max_queued_requests)
        speculator = None
        if self.options.speculative or self.options.draft_model:
            speculator = Speculator(
                parts.cost, self.options.num_speculative_tokens, parts.draft_share
            )
        self._core = Core(scheduler, admission, speculator)
        self._loop = EngineLoop(self._core, parts.runner, worker, self.options.step_timeout)
        self._validator = Validator(self.info, limits, self.options.max_logprobs)
        self._intake = Intake(parts, self._core, self._loop)
        self.sessions = Sessions(parts, self.options, seating, self._validator, self._intake)

    def generate(
        self, prompts: str | Sequence[PromptLike], params: SamplingParams = _DEFAULTS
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
        self, prompt: PromptLike, params: SamplingParams = _DEFAULTS, caller: Caller = _ANYONE
    ) -> AsyncIterator[Output]:
        """Yield pieces of the prompt's choices as they come. Closing the iterator aborts."""
        async with await self.submit([prompt], params, caller) as generation:
            async for output in generation:
                yield output

    async def submit(
        self,
        prompts: str | Sequence[PromptLike],
        params: SamplingParams = _DEFAULTS,
        caller: Caller = _ANYONE,
    ) -> Generation:
        """Start generating, or raise `InvalidRequestError` or `OverloadedError` at once."""
        validator, eos = self._validator, self.info.eos_token_ids
        validator.check_params(params)
        output = 1 if params.max_tokens is None else params.max_tokens
        fitted = [
            validator.fit_prompt(prompt, params.truncate_prompt_tokens, output)
            for prompt in await self._tokenize(prompts)
        ]
        entries = [
            self._entry(prompt, caller, validator.max_tokens(params, len(prompt.token_ids)))
            for prompt in fitted
        ]
        constraint = await self._intake.constraint(params, eos)
        return self._intake.start(entries, params, caller, eos, constraint)

    async def submit_embedding(
        self,
        prompts: str | Sequence[PromptLike],
        caller: Caller = _ANYONE,
        *,
        truncate_prompt_tokens: int | None = None,
    ) -> Generation:
        """As `submit`. Each result's `prompt.embedding` holds the vector."""
        params = SamplingParams(max_tokens=0, truncate_prompt_tokens=truncate_prompt_tokens)
        entries = [
            self._entry(self._validator.fit_prompt(prompt, truncate_prompt_tokens, 0), caller, None)
            for prompt in await self._tokenize(prompts)
        ]
        return self._intake.start(entries, params, caller)

    def check_capacity(self, caller: Caller = _ANYONE) -> None:
        """Raise `OverloadedError` if even the least request would be refused: a cheap gate."""
        if self._core.seating.tenants:
            self._core.admission.check(caller, [])

    def fault(self) -> str | None:
        """Why the engine is dead or stuck; None while it is well. Safe from any thread."""
        return self._loop.fault()

    def stats(self) -> Stats:
        core, speculator = self._core, self._core.speculator
        tenants = core.seating.tenants.values()
        return Stats(
            running=sum(len(tenant.running) for tenant in tenants),
            waiting=sum(len(tenant.waiting) for tenant in tenants),
            used_blocks=self._pool.total - self._pool.free,
            total_blocks=self._pool.total,
            sessions=len(self.sessions),
            preemptions=core.seating.preemptions,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_tokens=speculator.accepted if speculator else 0,
            **vars(core.totals),
        )

    def observe(self, observer: Observer) -> None:
        self._core.observers.append(observer)

    def watch_cache(self, listener: Callable[[CacheEvent], None]) -> Callable[[], None]:
        """Hear of every tenant's blocks as they enter and leave the prefix cache.

        The listener must be quick and must not raise. Returns the function that ends the watch.
        """
        self._pool.listeners.append(listener)
        return lambda: self._pool.listeners.remove(listener)

    def flush_cache(self, tenant: str = "") -> None:
        self._pool.flush(tenant)

    async def idle(self) -> None:
        """Wait until nothing is running or waiting, and every step has ended."""
        await self._loop.idle()

    def close(self) -> None:
        """Abort all work, and refuse any more."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _tokenize(self, prompts: str | Sequence[PromptLike]) -> list[Prompt]:
        def as_prompt(prompt: PromptLike) -> Prompt:
            if isinstance(prompt, str):
                return Prompt(self.tokenizer.encode(prompt) if prompt else [])
            return prompt if isinstance(prompt, Prompt) else Prompt(prompt)

        listed = [prompts] if isinstance(prompts, str) else prompts
        if not listed:
            raise InvalidRequestError("there must be at least one prompt", "prompt")
        if any(isinstance(prompt, int) for prompt in listed):
            raise InvalidRequestError("token ids go in a list for each prompt: [[1, 2]]", "prompt")
        if sum(len(prompt) for prompt in listed if isinstance(prompt, str)) > _LONG_TEXT:
            return await asyncio.to_thread(lambda: [as_prompt(prompt) for prompt in listed])
        return [as_prompt(prompt) for prompt in listed]

    def _entry(self, prompt: Prompt, caller: Caller, max_tokens: int | None) -> Entry:
        """With `max_tokens` None, the prompt is to be embedded."""
        context = Context(self._pool, self.info, caller.tenant, prompt.images)
        context.append_prompt(prompt.token_ids)
        return Entry(context, list(prompt.token_ids), max_tokens or 0, embeds=max_tokens is None)
