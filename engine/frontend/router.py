"""Keeps the open generations, and hands each its part of the core's updates."""

import asyncio
import itertools
import time
from collections.abc import Callable

from headrace.engine.cache.events import CacheEvent
from headrace.engine.core.messages import Abort, Accepted, Begun, Command, Prefilled, Reply, Update
from headrace.engine.errors import AbortedError, HeadraceError
from headrace.engine.frontend.generation import Generation, Observer
from headrace.engine.inputs import Caller
from headrace.engine.outputs import Output, PromptReport
from headrace.engine.transport.client import EngineClient

_MANY_READERS = 16  # fewer are woken at every step, whatever they cost
_LONGEST_REST = 0.01  # seconds


class OutputRouter:
    def __init__(self, client: EngineClient) -> None:
        self.observers: list[Observer] = []
        self.cache_listeners: list[Callable[[CacheEvent], None]] = []
        self._client = client
        self._ids = itertools.count()
        self._open: dict[int, Generation] = {}
        self._unwoken: dict[int, Generation] = {}  # their readers have not heard of new output
        self._rest_until = 0.0
        client.subscribe(self._on_update)

    def new_generation(self, prompts: list[list[int]], n: int, caller: Caller) -> Generation:
        reports = [PromptReport(token_ids) for token_ids in prompts]
        return Generation(next(self._ids), reports, n, caller, self._abort)

    async def start(self, generation: Generation, command: Command[Reply]) -> Reply:
        """Send the command that starts `generation`. If this raises, nothing is left running."""
        self._open[generation.id] = generation
        try:
            return await self._client.call(command)
        except HeadraceError:
            self._open.pop(generation.id, None)
            raise
        except BaseException:  # cancelled, perhaps after the core had accepted it
            generation.abort()
            raise

    def end_all(self, error: HeadraceError) -> None:
        for generation_id in list(self._open):
            self._end(generation_id, error)

    def _abort(self, generation: Generation) -> None:
        self._end(generation.id, AbortedError("the request was aborted"))
        self._client.notify(Abort(generation.id))

    def _end(self, generation_id: int, error: HeadraceError | None) -> None:
        if generation := self._open.pop(generation_id, None):
            self._unwoken.pop(generation_id, None)
            generation.end(error)

    def _on_update(self, update: Update) -> None:
        for event in update.events:
            if generation := self._open.get(event.id):
                self._on_event(generation, event)
        self._deliver_tokens(update)
        for generation_id, error in update.endings:
            self._end(generation_id, error)
        for cache_event in update.cache_events:
            for listener in self.cache_listeners:
                listener(cache_event)
        if update.fatal:
            self.end_all(update.fatal)
        if self._unwoken:
            self._wake_readers()

    def _deliver_tokens(self, update: Update) -> None:
        generations = self._open
        for generation_id, index, token_id, text in update.tokens:
            if generation := generations.get(generation_id):
                generation.put_token(index, token_id, text)
                self._unwoken[generation_id] = generation
        for piece in update.pieces:
            if generation := generations.get(piece[0]):
                generation.put(Output(*piece[1:]))
                self._unwoken[generation.id] = generation
        for generation_id, count in update.generated:
            if generation := generations.get(generation_id):
                generation.generated_tokens += count
        for observer in self.observers if update.token_gaps else ():
            observer.token_gaps(update.token_gaps)

    def _on_event(self, generation: Generation, event: Accepted | Begun | Prefilled) -> None:
        if isinstance(event, Accepted):
            generation.arrived_at, generation.predicted_wait = event.at, event.predicted_wait
            generation.passed_over = event.passed_over
            for observer in self.observers:
                generation.add_done_callback(observer.ended)
        elif isinstance(event, Begun):
            generation.begun_at = event.at
        else:
            report = generation.prompts[event.prompt_index]
            report.cached_tokens, report.logprobs = event.cached_tokens, event.logprobs
            report.embedding = event.embedding
            if generation.first_token_at is None:
                generation.first_token_at = event.at
                generation.wake()
                for observer in self.observers:
                    observer.first_token(generation)

    def _wake_readers(self) -> None:
        """After each round of readers, rest for half as long as it took.

        So streams leave a third of a busy event loop to new requests, and send fewer, larger
        chunks instead. First tokens and endings never wait.
        """
        began = time.monotonic()
        if began < self._rest_until:
            return
        readers, self._unwoken = self._unwoken, {}
        for generation in readers.values():
            generation.wake()
        if len(readers) > _MANY_READERS:
            asyncio.get_running_loop().call_soon(self._rest, began)  # after the readers' turns

    def _rest(self, round_began: float) -> None:
        now = time.monotonic()
        self._rest_until = now + min((now - round_began) / 2, _LONGEST_REST)
