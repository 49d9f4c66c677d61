"""Joins one scheduled request to its search and to the generation that awaits it."""

from dataclasses import dataclass, field

from headrace.engine.backends.batch import SamplerOutput, pending_token
from headrace.engine.decoding.sampling import read_logprobs
from headrace.engine.decoding.search import Search
from headrace.engine.frontend.generation import Generation
from headrace.engine.outputs import Output, PromptReport
from headrace.engine.scheduling.sequence import Chunk, Request, Sequence
from headrace.engine.worker.step import Scoring, Span


@dataclass(eq=False)
class Job:
    request: Request
    generation: Generation
    prompt_index: int
    prompt_logprobs: int | None
    search: Search | None = None  # None: it generates nothing
    first_token_at: float | None = None
    last_token_at: dict[int, float] = field(default_factory=dict)  # by choice

    @property
    def report(self) -> PromptReport:
        return self.generation.prompts[self.prompt_index]

    def emit(self, output: Output) -> None:
        output.index += self.prompt_index * self.generation.n
        self.generation.put(output)

    def span(self, chunk: Chunk) -> Span:
        sequence, context = chunk.sequence, chunk.sequence.context
        token_ids = context.tokens[chunk.start : chunk.end].tolist()
        token_ids = token_ids + chunk.drafts if token_ids else [pending_token(sequence.last_row)]
        span = Span(token_ids, chunk.start, context.blocks[:], drafts=len(chunk.drafts))
        if context.window:
            span.sinks, span.window, span.dropped = context.sinks, context.window, context.dropped
        if context.exit_depths is not None:
            span.exit_depths = context.exit_depths[chunk.start : chunk.end]
        if self.request.may_speculate and _decodes(sequence, chunk):
            span.preceding = context.tokens[chunk.start - 1]
        span.tiles = self.request.tiles
        if chunk.final:
            span.pooled = self.request.embeds
            span.rows = self.search.rows(chunk) if self.search else []
        return span

    def scoring(self, chunk: Chunk) -> Scoring:
        """A token is scored from the hidden state of the one before."""
        context, scores = chunk.sequence.context, chunk.scores
        slots = [context.slot(index - 1) for index in scores]
        targets = context.tokens[scores.start : scores.stop].tolist()
        return Scoring(slots, targets, self.prompt_logprobs or 0)

    def record_scores(self, chunk: Chunk, draws: SamplerOutput) -> None:
        assert self.report.logprobs is not None
        self.report.logprobs += [read_logprobs(draws, row) for row in range(len(chunk.scores))]


def _decodes(sequence: Sequence, chunk: Chunk) -> bool:
    return sequence.generated > 0 and chunk.final and chunk.start > 0
