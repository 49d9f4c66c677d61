"""Runs steps on the model. After start-up, only the worker thread comes here."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch, Floats, Ints
from headrace.engine.backends.block_tables import BlockTables
from headrace.engine.backends.sampling import SamplerOutput, SampleRow, SamplingBatch
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.info import Limits
from headrace.engine.models.base import Model
from headrace.engine.models.drafters.base import DeviceDrafter
from headrace.engine.worker.adapters import AdapterRows
from headrace.engine.worker.block_io import BlockIO, block_io
from headrace.engine.worker.caches import Caches, state_bytes
from headrace.engine.worker.drafting import Computed, Drafts
from headrace.engine.worker.hidden_states import HiddenStates
from headrace.engine.worker.images import ImageEmbeddings
from headrace.engine.worker.persistent_batch import PersistentBatch
from headrace.engine.worker.step import Decodes, Draw, Scoring, Span, Step, StepOutput

SCORING_ROWS = 96  # logits held at once while a prompt is scored


class Runner:
    def __init__(
        self, model: Model, drafter: DeviceDrafter | None, layout: CacheLayout, limits: Limits
    ) -> None:
        self.model = model
        self.backend = backend = model.backend
        blocks, block_size = limits.cache_blocks, limits.block_size
        self._batch = PersistentBatch(
            _block_tables(model, drafter, len(layout.windows), limits),
            block_size,
            recurrent=bool(state_bytes(model, drafter)),
            least_tokens=limits.least_tokens,
            vision=model.info.vision,
        )
        self._images = ImageEmbeddings(model.image_encoder) if model.image_encoder else None
        self._adapters = AdapterRows(model.lora) if model.lora else None
        self._drafter = drafter
        self._launched: deque[Callable[[], StepOutput] | Exception] = deque()
        self._last_drawn: Tensor | None = None  # the table that pending tokens refer to
        if model.info.generates:
            model.taps = drafter.taps if drafter else ()
            self.caches = Caches(model, layout, blocks, block_size, limits.state_slots, drafter)
            self.hidden = HiddenStates(model, drafter, blocks, block_size)
            self._draw = backend.compile_draw(model.logits, 1 + limits.most_drafts)
        if drafter:
            self._draw_drafts = backend.compile_draw(drafter.logits, max(1, drafter.reach))

    def advance(self, step: Step | None) -> StepOutput | Exception | None:
        """Launch `step`, and collect the oldest in flight unless the device can take another."""
        if step is not None:
            self._launched.append(self._try_launch(step))
            if self.backend.overlaps and len(self._launched) < 2:
                return None
        collect = self._launched.popleft()
        try:
            output = collect if isinstance(collect, Exception) else collect()
        except Exception as error:
            output = error
        drawn = None if isinstance(output, Exception) else output.drawn
        self._batch.sampling.resolve_pending(drawn.tokens if drawn else None)
        return output

    def block_io(self) -> BlockIO:
        """For other threads, which copy blocks while the steps go on."""
        views = [self.hidden.by_block.view(torch.uint8)]
        states = self.caches.states
        state_views = [states.view(torch.uint8)] if states.numel() else []
        return block_io(views + self.caches.paged.block_views(), state_views)

    @property
    def launch_error(self) -> Exception | None:
        """Of a step in flight, which `advance` has yet to return."""
        return next((each for each in self._launched if isinstance(each, Exception)), None)

    def fault(self) -> str | None:
        """Why no more steps can run. Only a runner that leads other ranks comes to that."""
        return None

    def close(self) -> None:
        """End any other ranks."""

    def _try_launch(self, step: Step) -> Callable[[], StepOutput] | Exception:
        try:
            with torch.inference_mode():
                return self._launch(step)
        except Exception as error:
            # The next step may already name this one's tokens.
            self._last_drawn = torch.zeros(max(step.draw_count, 1), 1, device=self.backend.device)
            return error

    def _launch(self, step: Step) -> Callable[[], StepOutput]:
        self._update_rows(step)
        if self._images:
            for row, task in step.tasks:
                self._images.encode(row, task)
        has_tokens = step.decodes.rows or step.spans
        previous = self._last_drawn if self.backend.overlaps else None
        drafts = self._draft(step, previous) if has_tokens else None
        tables, embeddings = self._forward(step, drafts, previous) if has_tokens else ([], [])
        scores = [self._score(scoring) for scoring in step.scorings]
        guesses = drafts.to_download() if drafts else []
        wait = self.backend.download(tables + embeddings + scores + guesses)

        def collect() -> StepOutput:
            arrays: list[Floats] = wait()
            output = StepOutput()
            if drafts:
                output.drafts = drafts.by_row([arrays.pop() for _ in guesses])
            if tables:
                output.drawn = SamplerOutput(arrays.pop(0))
            output.embeddings = arrays[: len(embeddings)]
            output.scores = [SamplerOutput(table) for table in arrays[len(embeddings) :]]
            return output

        return collect

    def _update_rows(self, step: Step) -> None:
        if self._images:
            self._images.update(step)
        if self._adapters:
            self._adapters.update(step)
        self._batch.update(step)
        self._batch.sampling.record(step)
        if self._drafter:
            for row in step.removed:
                self._drafter.forget(row)
        if step.copies:
            self._copy_blocks(step.copies)
        if step.state_copies:
            self.caches.copy_states(step.state_copies)

    def _draft(self, step: Step, previous: Tensor | None) -> Drafts | None:
        if self._drafter is None:
            return None
        drafts = Drafts(step, self._batch, self.hidden, self._draw_drafts, previous)
        self._drafter.draft(drafts)
        return drafts

    def _forward(
        self, step: Step, drafts: Drafts | None, previous: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The sampler's table, if anything is drawn, and the embeddings."""
        model, backend = self.model, self.backend
        spans = drafts.spans() if drafts else step.spans
        batch = self._batch.pack(step.decodes, spans)
        staged = backend.stage(batch, drafts.table if drafts else previous)
        inputs = model.embed(staged)
        placed = list(zip(spans, _span_tokens(batch, len(spans)), strict=True))
        if self._images:
            for span, tokens in placed:
                self._images.place(span, inputs[tokens])
        adapters = self._adapters
        slots = adapters.of_tokens(step.decodes, spans, batch) if adapters else None
        with self._adapted(slots):
            hidden = model.forward(inputs, staged)
        if model.info.generates:
            self.hidden.store(batch, hidden)
        if self._drafter:
            hidden, states = self._without_taps(hidden)
            self._drafter.absorb(Computed(staged, states, self.hidden, self._images, placed))

        embeddings = [
            self._pool(span.row, hidden[tokens]) for span, tokens in placed if span.pooled
        ]
        rows, needed = self._plan_draws(step.decodes, placed)
        if not needed:
            return [], embeddings
        if len(needed) < len(batch.token_ids):
            hidden = hidden.index_select(0, backend.upload(np.array(needed, np.int32)))
        slots = adapters.for_head(slots[needed]) if adapters and slots is not None else None
        if slots is None:
            self._last_drawn = self._draw(hidden, rows, previous)
        else:  # the compiled draw has the plain head
            with self._adapted(slots):
                self._last_drawn = backend.sample(model.logits(hidden), rows, previous)
        return [self._last_drawn], embeddings

    def _without_taps(self, forwarded: Tensor) -> tuple[Tensor, Tensor]:
        """The final hidden states, and the states that the drafter asked for."""
        if not self.model.taps:
            return forwarded, forwarded
        width = self.model.info.hidden_size
        final = forwarded[:, :width].to(self.backend.activation_dtype).contiguous()
        return final, forwarded[:, width:]

    def _pool(self, row: int, hidden: Tensor) -> Tensor:
        with self._head_adapted(row, 1):  # a reranker may read the last token's logits
            return self.model.pool(hidden)

    def _adapted(self, slots: Ints | None) -> AbstractContextManager[None]:
        """Within it, each token goes through the adapter in its slot."""
        if self._adapters is None or slots is None:
            return nullcontext()
        return self._adapters.applied(slots)

    def _head_adapted(self, row: int, tokens: int) -> AbstractContextManager[None]:
        """Within it, the head takes so many tokens through this row's adapter."""
        adapters = self._adapters
        return self._adapted(adapters.for_head(adapters.of_row(row, tokens)) if adapters else None)

    def _plan_draws(
        self, decodes: Decodes, spans: list[tuple[Span, slice]]
    ) -> tuple[SamplingBatch, list[int]]:
        """The sampler's rows, and the tokens of the batch whose logits they read."""
        rows, positions = decodes.rows[:], [position + 1 for position in decodes.positions]
        needed = list(range(len(rows)))
        sources = needed[:]
        draws: dict[int, Draw] = {}
        for span, tokens in spans:
            for draw in span.draws:
                draws[len(rows)] = draw
                rows.append(span.row)
                positions.append(span.start + len(span.token_ids) - span.drafts + draw.after_drafts)
                sources.append(len(needed) + draw.after_drafts)
            if span.draws:
                needed += range(tokens.stop - 1 - span.drafts, tokens.stop)
        return self._batch.sampling.batch(rows, positions, sources, draws), needed

    def _score(self, scoring: Scoring) -> Tensor:
        tables = []
        for first in range(0, len(scoring.slots), SCORING_ROWS):
            part = slice(first, first + SCORING_ROWS)
            rows = [
                SampleRow(source, top_logprobs=scoring.top_logprobs, target=target)
                for source, target in enumerate(scoring.targets[part])
            ]
            with self._head_adapted(scoring.row, len(rows)):
                logits = self.model.logits(self.hidden.final_states(scoring.slots[part]))
            tables.append(self.backend.sample(logits, SamplingBatch.of(rows)))
        return torch.cat(tables)

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = zip(*copies, strict=True)
        self.caches.paged.copy_blocks(sources, targets)
        self.hidden.copy_blocks(copies)


def _span_tokens(batch: Batch, spans: int) -> list[slice]:
    """Where in the batch the tokens of its last `spans` sequences are."""
    bounds = batch.starts[-1 - spans :].tolist()
    return list(map(slice, bounds, bounds[1:]))


def _block_tables(
    model: Model, drafter: DeviceDrafter | None, groups: int, limits: Limits
) -> BlockTables:
    if model.info.own_cache:  # it reads them on the host, by sequence
        return BlockTables(groups, limits.max_num_seqs)
    # A session's window is trimmed only after a chunk, and a drafter writes further ahead.
    ahead = limits.max_num_batched_tokens + (drafter.reach if drafter else 0)
    tokens = limits.max_model_len + ahead
    return model.backend.block_tables(groups, limits.max_num_seqs, tokens // limits.block_size + 3)
