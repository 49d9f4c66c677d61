"""Runs steps on the model. After start-up, only the worker thread comes here."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch, Floats, SamplerOutput, SampleRow
from headrace.engine.models.base import Model
from headrace.engine.scheduling.sequence import TileJob
from headrace.engine.worker.drafter import Drafter
from headrace.engine.worker.step import Outcome, Scoring, Span, Step, pack

SCORING_ROWS = 96  # logits held at once while a prompt is scored


class Runner:
    def __init__(self, model: Model, draft: Model | None, blocks: int, block_size: int) -> None:
        self.model = model
        self.backend = backend = model.backend
        self._block_size = block_size
        self._drafter = draft and Drafter(draft, blocks, block_size)
        self._launched: deque[Callable[[], Outcome] | Exception] = deque()
        self._last_draws: Tensor | None = None
        if model.info.generates:
            self._cache = backend.allocate_cache(model.cache_shape, blocks, block_size)
            model.bind(self._cache)
            # Each cached token's final hidden state, so that scoring a cached prompt needs
            # only the head.
            size = (blocks * block_size, model.info.hidden_size)
            self._kept = torch.empty(size, dtype=backend.activation_dtype, device=backend.device)

    def advance(self, step: Step | None) -> Outcome | Exception | None:
        """Launch `step`, and collect the oldest in flight unless the device can take another."""
        if step is not None:
            try:
                with torch.inference_mode():
                    self._launched.append(self._launch(step))
            except Exception as error:
                self._launched.append(error)
                # The next step may already name this one's tokens.
                rows = sum(len(span.rows) for span in step.spans)
                self._last_draws = torch.zeros(max(rows, 1), 1, device=self.backend.device)
            if self.backend.overlaps and len(self._launched) < 2:
                return None
        collect = self._launched.popleft()
        try:
            return collect if isinstance(collect, Exception) else collect()
        except Exception as error:
            return error

    def _launch(self, step: Step) -> Callable[[], Outcome]:
        if step.copies:
            self._copy_blocks(step.copies)
        if step.tile is not None:
            self._encode_slice(step.tile, step.finishes_tile)
        outcome = Outcome()
        draws, embeddings = self._forward(step.spans, outcome) if step.spans else ([], [])
        scores = [self._score(scoring) for scoring in step.scorings]
        wait = self.backend.download(draws + embeddings + scores)

        def collect() -> Outcome:
            arrays: list[Floats] = wait()
            if draws:
                outcome.draws = SamplerOutput(arrays.pop(0))
            outcome.embeddings = arrays[: len(embeddings)]
            outcome.scores = [SamplerOutput(table) for table in arrays[len(embeddings) :]]
            return outcome

        return collect

    def _forward(self, spans: list[Span], outcome: Outcome) -> tuple[list[Tensor], list[Tensor]]:
        """The draws, if there are any, and the embeddings."""
        model, backend = self.model, self.backend
        previous = self._last_draws if backend.overlaps else None
        if self._drafter:
            self._drafter.fill(spans)
        batch = pack(spans, self._block_size)
        staged = backend.stage(batch, previous)
        inputs = model.embed(staged)
        if model.info.vision:
            _place_images(inputs, spans, batch)
        hidden, outcome.exit_depths = model.forward(inputs, staged)
        if model.info.generates:
            self._kept.index_copy_(0, backend.upload(batch.slots), hidden.to(self._kept.dtype))

        rows: list[SampleRow] = []
        sampled: list[int] = []  # the tokens whose logits are needed
        embeddings = []
        for span, end in zip(spans, batch.starts[1:].tolist(), strict=True):
            if span.pooled:
                embeddings.append(model.pool(hidden[end - len(span.token_ids) : end]))
            elif span.rows:
                for row in span.rows:
                    row.source += len(sampled)
                rows += span.rows
                sampled += range(end - 1 - span.drafts, end)
        if not rows:
            return [], embeddings
        if len(sampled) < len(hidden):
            hidden = hidden.index_select(0, backend.upload(np.array(sampled, np.int32)))
        self._last_draws = backend.sample(model.logits(hidden), rows, previous)
        return [self._last_draws], embeddings

    def _score(self, scoring: Scoring) -> Tensor:
        tables = []
        for first in range(0, len(scoring.slots), SCORING_ROWS):
            part = slice(first, first + SCORING_ROWS)
            slots = self.backend.upload(np.array(scoring.slots[part], np.int32))
            rows = [
                SampleRow(source, top_logprobs=scoring.top_logprobs, target=target)
                for source, target in enumerate(scoring.targets[part])
            ]
            logits = self.model.logits(self._kept.index_select(0, slots))
            tables.append(self.backend.sample(logits, rows))
        return torch.cat(tables)

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = zip(*copies, strict=True)
        self._cache.copy_blocks(sources, targets)
        if self._drafter:
            self._drafter.cache.copy_blocks(sources, targets)
        kept = self._kept.unflatten(0, (-1, self._block_size))
        for source, target in copies:
            kept[target] = kept[source]

    def _encode_slice(self, job: TileJob, finish: bool) -> None:
        """`job.progress` is the paused encoder, and at the end its result."""
        if job.progress is None:
            job.progress = self.model.encode_tile(job.tile.pixels)
        while not isinstance(job.progress, Tensor):
            try:
                next(job.progress)
            except StopIteration as done:
                job.progress = done.value
            if not finish:
                return


def _place_images(inputs: Tensor, spans: list[Span], batch: Batch) -> None:
    for span, first in zip(spans, batch.starts.tolist(), strict=False):
        for job in span.tiles:
            start = max(job.tile.start, span.start)
            count = min(job.tile.start + job.tile.length, span.start + len(span.token_ids)) - start
            if count > 0:
                rows = job.progress[start - job.tile.start :][:count]
                inputs[first + start - span.start :][:count] = rows
