"""Hands each step's draws to their requests, and gathers what the frontend is to hear."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from headrace.engine.backends.batch import Floats
from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.core.messages import Begun, Prefilled, Update
from headrace.engine.core.request_state import GenerationState, RequestState
from headrace.engine.decoding.sampling import read_logprobs
from headrace.engine.decoding.search import Emit
from headrace.engine.decoding.speculation import Speculator
from headrace.engine.errors import GenerationError, HeadraceError
from headrace.engine.outputs import Output
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Chunk, Plan, Request, Sequence
from headrace.engine.worker.step import StepOutput

logger = logging.getLogger("headrace")


@dataclass
class Totals:
    """Counts steps and tokens since the engine started."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class OutputProcessor:
    def __init__(self, queues: SequenceQueues, speculator: Speculator | None) -> None:
        self.generations: dict[int, GenerationState] = {}
        self.states: dict[Request, RequestState] = {}  # the unfinished ones
        self.totals = Totals()
        self.update = Update()
        self.on_update: Callable[[Update], None] = lambda update: None
        self._queues = queues
        self.speculator = speculator

    def emitter(self, state: RequestState) -> Emit:
        generation = state.generation
        return partial(self._emit, generation.id, state.prompt_index * generation.n)

    def add(self, generation: GenerationState, states: list[RequestState]) -> None:
        self.generations[generation.id] = generation
        for state in states:
            self.states[state.request] = state
            generation.unfinished.add(state.request)

    def stop(self, generation: GenerationState, error: HeadraceError | None) -> None:
        """Ends a generation, unless it has ended. Its blocks are freed once no step uses them."""
        if self.generations.pop(generation.id, None) is None:
            return
        for request in generation.unfinished:
            del self.states[request]
            for sequence in list(request.sequences):
                self._queues.retire(sequence)
        if generation.expiry:
            generation.expiry.cancel()
        self.update.endings.append((generation.id, error))

    def fail(self, state: RequestState, error: Exception) -> None:
        if not isinstance(error, HeadraceError):
            # Without its message, which could quote the request's text.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("a request failed with %s\n%s", type(error).__name__, stack)
        self.stop(state.generation, as_generation_error(error))

    def cut_short(self, sequence: Sequence) -> None:
        state = self.states[sequence.request]
        assert state.search
        state.search.cut_short(sequence)
        if not state.request.sequences:
            self._finish(state)

    def flush(self) -> None:
        update, self.update = self.update, Update()
        self.on_update(update)

    def note_begun(self, plan: Plan, now: float) -> None:
        for chunk in plan.chunks:
            generation = self.states[chunk.sequence.request].generation
            if not generation.begun:
                generation.begun = True
                self.update.events.append(Begun(generation.id, now))

    def fail_step(self, plan: Plan, error: Exception) -> None:
        logger.error("a step failed", exc_info=error)
        for sequence in (*plan.decodes, *(chunk.sequence for chunk in plan.chunks)):
            if state := self.states.get(sequence.request):
                self.stop(state.generation, as_generation_error(error))

    def commit(
        self, plan: Plan, draw_indices: list[int | None], output: StepOutput, now: float
    ) -> None:
        if plan.decodes and output.drawn:
            self._commit_decodes(plan, output.drawn, now)
        for chunk, first_draw in zip(plan.chunks, draw_indices, strict=True):
            if first_draw is not None:
                self._commit_chunk(chunk, first_draw, output, now)

    def _commit_decodes(self, plan: Plan, drawn: SamplerOutput, now: float) -> None:
        """Hands each plain decode its token. Most tokens pass here, so it must be quick."""
        states, tokens, gaps = self.states, self.update.tokens, self.update.token_gaps
        before = len(tokens)
        for index, sequence in enumerate(plan.decodes):
            position, token = plan.positions[index], drawn.tokens[index]
            sequence.mark_computed(position, position + 1)
            if sequence.retired:
                continue
            state = states[sequence.request]
            assert state.search
            try:
                if (text := state.search.accept_ordinary(sequence, token)) is None:
                    self._note_tokens(
                        state, sequence, state.search.accept(sequence, drawn, index), now
                    )
                    continue
            except Exception as error:
                self.fail(state, error)
                continue
            generation = state.generation
            tokens.append(
                (generation.id, state.prompt_index * generation.n + sequence.choice, token, text)
            )
            gap, sequence.last_token_at = now - sequence.last_token_at, now
            gaps[gap] = gaps.get(gap, 0) + 1
        self.totals.generated_tokens += len(tokens) - before

    def _commit_chunk(self, chunk: Chunk, first_draw: int, output: StepOutput, now: float) -> None:
        sequence, request = chunk.sequence, chunk.sequence.request
        scores = output.scores.pop(0) if chunk.scores else None
        embedding = output.embeddings.pop(0) if chunk.final and request.embeds else None
        sequence.mark_computed(chunk.start, chunk.end)
        if sequence.retired:
            return
        state = self.states[request]
        try:
            if scores and state.prompt_logprobs is not None:
                state.prompt_logprobs += [
                    read_logprobs(scores, i) for i in range(len(chunk.scores))
                ]
            if not chunk.final:
                return
            if not sequence.generated:
                sequence.last_token_at = now
                self._note_prefilled(state, embedding, now)
            if state.search:
                self._accept(state, chunk, first_draw, output, now)
            else:
                self._queues.retire(sequence)
                for choice in range(state.generation.n):
                    self.emitter(state)(Output(choice, finish_reason="length"))
                self._finish(state)
        except Exception as error:
            self.fail(state, error)

    def _note_prefilled(self, state: RequestState, embedding: Floats | None, now: float) -> None:
        request = state.request
        history = request.prompt_length - state.new_tokens
        cached = max(0, (request.cached_tokens or 0) - history)
        self.totals.prompt_tokens += state.new_tokens
        self.totals.cached_tokens += cached
        self.update.events.append(
            Prefilled(
                state.generation.id,
                now,
                state.prompt_index,
                cached,
                state.prompt_logprobs,
                embedding,
            )
        )

    def _accept(
        self, state: RequestState, chunk: Chunk, first_draw: int, output: StepOutput, now: float
    ) -> None:
        sequence = chunk.sequence
        assert state.search and output.drawn and sequence.row is not None
        drafts = output.drafts.get(sequence.row, chunk.drafts)
        count = state.search.accept(sequence, output.drawn, first_draw, drafts)
        if drafts and self.speculator:
            self.speculator.learn(sequence, len(drafts), count - 1)
        if count:
            self._note_tokens(state, sequence, count, now)

    def _note_tokens(self, state: RequestState, sequence: Sequence, count: int, now: float) -> None:
        request, gaps = state.request, self.update.token_gaps
        self.update.generated.append((state.generation.id, count))
        self.totals.generated_tokens += count
        if gap := now - sequence.last_token_at:
            gaps[gap] = gaps.get(gap, 0) + 1
        for served in request.sequences if request.lockstep else (sequence,):
            served.last_token_at = now
        if sequence.retired:
            self._queues.estimator.note_finished(sequence)
        if not request.sequences:
            self._finish(state)

    def _finish(self, state: RequestState) -> None:
        del self.states[state.request]
        state.generation.unfinished.remove(state.request)
        if not state.generation.unfinished:
            self.stop(state.generation, None)

    def _emit(self, generation_id: int, first_index: int, output: Output) -> None:
        self.update.pieces.append(
            (
                generation_id,
                first_index + output.index,
                output.text,
                output.token_ids,
                output.logprobs,
                output.finish_reason,
                output.stop_reason,
                output.lags,
            )
        )


def as_generation_error(error: Exception) -> HeadraceError:
    """Wraps an unexpected error, without its text, which could hold another request's data."""
    if isinstance(error, HeadraceError):
        return error
    return GenerationError(f"generation failed with {type(error).__name__}; see the server's log")
