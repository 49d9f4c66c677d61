"""One step, on the event loop's side: plan it, hand it over, commit what comes back."""

import logging
import time
import traceback
from collections import deque
from dataclasses import dataclass

from headrace.engine.core.request_state import Job
from headrace.engine.decoding.speculation import Speculator
from headrace.engine.errors import GenerationError, HeadraceError
from headrace.engine.frontend.generation import Generation, Observer
from headrace.engine.outputs import Output
from headrace.engine.scheduling.admission import Admission
from headrace.engine.scheduling.scheduler import Scheduler
from headrace.engine.scheduling.sequence import Chunk, Plan, Request, Sequence
from headrace.engine.worker.step import Outcome, Span, Step

logger = logging.getLogger("headrace")


@dataclass
class Totals:
    """Since the start."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


@dataclass
class _Flight:
    plan: Plan
    parts: list[tuple[Chunk, Job, Span | None]]
    launched_at: float


class Core:
    def __init__(
        self, scheduler: Scheduler, admission: Admission, speculator: Speculator | None
    ) -> None:
        self.scheduler = scheduler
        self.seating = scheduler.seating
        self.admission = admission
        self.speculator = speculator
        self.observers: list[Observer] = []
        self.totals = Totals()
        self.generations: dict[Generation, set[Job]] = {}  # with their unfinished jobs
        self._jobs: dict[Request, Job] = {}
        self._flights: deque[_Flight] = deque()
        self._committed_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._flights)

    @property
    def in_flight(self) -> bool:
        return bool(self._flights)

    def add(self, generation: Generation, work: list[tuple[Job, Sequence]]) -> None:
        self.generations[generation] = {job for job, _ in work}
        for observer in self.observers:
            generation.add_done_callback(observer.ended)
        for job, sequence in work:
            self._jobs[job.request] = job
            self.seating.add(sequence)

    def stop(self, generation: Generation, error: HeadraceError) -> None:
        """End a generation now, unless it has ended. Its blocks follow when their step has."""
        if generation not in self.generations:
            return
        for job in self.generations.pop(generation):
            del self._jobs[job.request]
            for sequence in list(job.request.sequences):
                self.seating.retire(sequence)
        generation.end(error)

    def next_step(self) -> Step | None:
        """None if nothing can be launched now."""
        draft = self.speculator.draft if self.speculator else None
        plan = self.scheduler.plan(draft)
        if not plan.chunks and not self._flights and self._jobs:
            if stuck := self.seating.break_deadlock():
                cause = "the cache has no room for this request beside the windowed sessions"
                refusal = self.admission.refusal(stuck.request.caller, "cache_full", cause)
                self.stop(self._jobs[stuck.request].generation, refusal)
            plan = self.scheduler.plan(draft)
        if not plan.chunks:
            return None

        now = time.monotonic()
        step = Step(copies=plan.copies, tile=plan.tile)
        step.finishes_tile = plan.tile is not None and not plan.tile.slices_left
        flight, rows = _Flight(plan, [], now), 0
        for chunk, job in [(chunk, self._jobs[chunk.sequence.request]) for chunk in plan.chunks]:
            job.generation.begun_at = job.generation.begun_at or now
            try:
                span = job.span(chunk) if chunk.end > chunk.start else None
            except Exception as error:
                self._fail(job, error)
                continue
            if span is not None:
                step.spans.append(span)
                chunk.first_row = chunk.sequence.last_row = rows
                rows += len(span.rows)
            if chunk.scores:
                step.scorings.append(job.scoring(chunk))
            flight.parts.append((chunk, job, span))
        self._flights.append(flight)
        self.admission.step_ends_at = now + self.scheduler.cost.seconds(plan.work)
        return step

    def commit(self, outcome: Outcome | Exception) -> None:
        """Of the oldest step in flight."""
        flight, now = self._flights.popleft(), time.monotonic()
        if isinstance(outcome, Exception):
            logger.error("a step failed", exc_info=outcome)
            for _, job, _ in flight.parts:
                self.stop(job.generation, _as_generation_error(outcome))
        else:
            seconds = now - max(flight.launched_at, self._committed_at)
            self.scheduler.cost.learn(flight.plan.work, seconds)
            for chunk, job, span in flight.parts:
                try:
                    self._commit_chunk(chunk, job, span, outcome, now)
                except Exception as error:
                    self._fail(job, error)
        self.scheduler.settle(flight.plan)
        self.totals.steps += 1
        self._committed_at = self.admission.step_ends_at = now

    def _commit_chunk(
        self, chunk: Chunk, job: Job, span: Span | None, outcome: Outcome, now: float
    ) -> None:
        sequence, context = chunk.sequence, chunk.sequence.context
        scores = outcome.scores.pop(0) if chunk.scores else None
        embedding = outcome.embeddings.pop(0) if span and span.pooled else None
        if span and outcome.exit_depths and context.exit_depths is not None:
            count = len(span.token_ids)
            context.exit_depths[chunk.start : chunk.end] = outcome.exit_depths[:count]
            del outcome.exit_depths[:count]
        self.scheduler.mark_computed(chunk)
        if sequence.retired:
            return
        if scores is not None:
            job.record_scores(chunk, scores)
        if not chunk.final:
            return
        if not sequence.generated:
            self._note_prefilled(job, now)
        if job.search is None:
            job.report.embedding = embedding
            self.seating.retire(sequence)
            for choice in range(job.generation.n):
                job.emit(Output(choice, finish_reason="length"))
        else:
            assert span is not None
            assert outcome.draws is not None
            chunk.drafts = span.token_ids[len(span.token_ids) - span.drafts :]
            self._note_tokens(job, chunk, job.search.accept(chunk, outcome.draws), now)
        if not job.request.sequences:
            self._finish(job)

    def _note_prefilled(self, job: Job, now: float) -> None:
        generation, report = job.generation, job.report
        earlier = job.request.prompt_length - len(report.token_ids)  # in a session's history
        report.cached_tokens = max(0, (job.request.cached_tokens or 0) - earlier)
        self.totals.prompt_tokens += len(report.token_ids)
        self.totals.cached_tokens += report.cached_tokens
        if generation.first_token_at is None:
            generation.mark_first_token(now)
            for observer in self.observers:
                observer.first_token(generation)

    def _note_tokens(self, job: Job, chunk: Chunk, count: int, now: float) -> None:
        if not count:
            return
        if chunk.drafts and self.speculator:
            self.speculator.learn(chunk, count - 1)
        if chunk.sequence.retired:
            self.admission.note_finished(chunk.sequence)
        job.generation.generated_tokens += count
        self.totals.generated_tokens += count
        choice = 0 if job.request.lockstep else chunk.sequence.choice
        # A forked choice drew its first token in the step of the prompt's first choice.
        last = job.last_token_at.get(choice, job.first_token_at)
        job.last_token_at[choice], job.first_token_at = now, job.first_token_at or now
        for observer in self.observers:
            observer.tokens(job.generation, count, None if last is None else now - last)

    def _finish(self, job: Job) -> None:
        del self._jobs[job.request]
        unfinished = self.generations[job.generation]
        unfinished.remove(job)
        if not unfinished:
            del self.generations[job.generation]
            job.generation.end(None)

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, HeadraceError):
            # Without its message, which could quote the request's text.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("a request failed with %s\n%s", type(error).__name__, stack)
        self.stop(job.generation, _as_generation_error(error))


def _as_generation_error(error: Exception) -> HeadraceError:
    """Only the type of a foreign error: its text could hold another request's data."""
    if isinstance(error, HeadraceError):
        return error
    return GenerationError(f"generation failed with {type(error).__name__}; see the server's log")
