"""The caller's end of an accepted request: a mailbox of outputs, and its timings."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Self

from headrace.engine.errors import HeadraceError
from headrace.engine.inputs import Caller
from headrace.engine.outputs import Output, PromptReport, Result, SessionInfo

logger = logging.getLogger("headrace")


class Observer:
    """Told of every generation's progress, on the event loop. Override what you need."""

    def first_token(self, generation: "Generation") -> None:
        """The first step that yields anything for it has ended."""

    def token_gaps(self, gaps: Mapping[float, int]) -> None:
        """In one step, so many sequences got tokens so many seconds after their last."""

    def ended(self, generation: "Generation") -> None:
        """Called once; `generation.error` tells how it went."""


class Generation:
    """Iterate for outputs as they come. Leaving an `async with` block aborts what is left.

    Outputs wait merged by choice, so a slow reader costs no more than the reply itself.
    Times are from `time.monotonic`.
    """

    def __init__(
        self,
        id: int,
        prompts: list[PromptReport],
        n: int,
        caller: Caller,
        abort: Callable[["Generation"], None],
    ) -> None:
        self.id = id
        self.prompts = prompts
        self.n = n
        self.caller = caller
        self.generated_tokens = 0  # those of discarded beams and best_of choices too
        self.predicted_wait = 0.0  # seconds to the first token
        self.passed_over: tuple[str, ...] = ()  # keywords of its schemas that are not enforced
        self.arrived_at = time.monotonic()
        self.begun_at: float | None = None
        self.first_token_at: float | None = None
        self.ended_at: float | None = None
        self.error: HeadraceError | None = None
        self.session_before: SessionInfo | None = None  # of the session that it continues
        self.finish_reasons: list[str] = []  # of the choices that have ended
        self._abort = abort
        self._read = Counter[int]() if n * len(prompts) > 1 else None  # tokens, by choice
        self._mailbox: dict[int, Output] = {}
        self._delivered = False
        self._changed = asyncio.Event()
        self._callbacks: list[Callable[[Generation], None]] = []

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(prompt.cached_tokens for prompt in self.prompts)

    def choice_lengths(self) -> list[int]:
        """Each choice's tokens, whether or not they have been read. For a done callback."""
        if self._read is None:
            return [self.generated_tokens]
        unread = Counter({index: len(output.token_ids) for index, output in self._mailbox.items()})
        return list((self._read + unread).values())

    async def started(self) -> None:
        """Wait for the first token. Raises a late refusal, or a failure that came before it."""
        while self.first_token_at is None and self.ended_at is None:
            await self._change()
        if self.error and not self._delivered:
            raise self.error

    async def results(self) -> list[Result]:
        """Wait for the end, and return all that has not been read, prompt by prompt."""
        async with self:
            while self.ended_at is None:
                await self._change()
        if self.error:
            raise self.error
        results = [Result(prompt, []) for prompt in self.prompts]
        for index in sorted(self._mailbox):
            results[index // self.n].outputs.append(self._mailbox.pop(index))
        return results

    def abort(self) -> None:
        """Stop the work at once. Does nothing after the end."""
        if self.ended_at is None:
            self._abort(self)

    def add_done_callback(self, callback: Callable[["Generation"], None]) -> None:
        if self.ended_at is None:
            self._callbacks.append(callback)
        else:
            callback(self)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.abort()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while True:
            for index, output in self._mailbox.items():
                # One that lags waits for its text, so that a chunk's tokens spell it.
                if not output.lags or self.ended_at is not None:
                    if self._read is not None:
                        self._read[index] += len(output.token_ids)
                    return self._mailbox.pop(index)
            if self.ended_at is not None:
                raise self.error or StopAsyncIteration
            await self._change()

    # The router's side.

    def put(self, output: Output) -> None:
        self._delivered = True
        if output.finish_reason:
            self.finish_reasons.append(output.finish_reason)
        if (waiting := self._mailbox.setdefault(output.index, output)) is not output:
            waiting.extend(output)

    def put_token(self, index: int, token_id: int, text: str) -> None:
        self.generated_tokens += 1
        if (waiting := self._mailbox.get(index)) is None:
            self.put(Output(index, text, [token_id]))
        else:
            waiting.text += text
            waiting.token_ids.append(token_id)

    def wake(self) -> None:
        self._changed.set()

    def end(self, error: HeadraceError | None) -> None:
        self.ended_at, self.error = time.monotonic(), error
        self._changed.set()
        while self._callbacks:
            try:
                self._callbacks.pop(0)(self)
            except Exception:
                logger.exception("a generation's callback failed")

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
