"""Writes the scheduler's plan as a step for the runner, with only what the runner lacks."""

from collections.abc import Callable, Mapping

import numpy as np

from headrace.engine.backends.batch import pending_token
from headrace.engine.core.request_state import RequestState
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Chunk, Plan, Request, Sequence
from headrace.engine.worker.step import (
    Decodes,
    NewRow,
    SamplingState,
    Scoring,
    Span,
    Step,
    TableEdit,
)

_NO_SAMPLING = SamplingState()


class StepBuilder:
    def __init__(self, queues: SequenceQueues, states: Mapping[Request, RequestState]) -> None:
        self._queues = queues
        self._states = states
        self._free_rows = list(reversed(range(queues.batch_slots.total)))

    def build(
        self, plan: Plan, fail: Callable[[RequestState, Exception], None]
    ) -> tuple[Step, list[int | None]]:
        """Returns the step, and the index of each chunk's first draw, or None if it was left out.

        A request whose draws cannot be worked out is passed to `fail`, once the step is whole.
        """
        queues = self._queues
        step = Step(removed=queues.vacated_rows, copies=queues.cache.take_copies())
        step.forgotten_images = queues.encoder_cache.take_forgotten()
        self._free_rows += step.removed
        queues.vacated_rows = []
        step.decodes = self._decodes(plan, step)

        draw_indices: list[int | None] = []
        failures, drawn = [], len(plan.decodes)
        for chunk in plan.chunks:
            state = self._states[chunk.sequence.request]
            try:
                draws = self._add_chunk(step, chunk, state)
            except Exception as error:
                failures.append((state, error))
                draw_indices.append(None)
                continue
            chunk.sequence.draw_index = drawn
            draw_indices.append(drawn)
            drawn += draws
        if states := queues.cache.states:
            step.state_copies = states.pool.take_copies()
            step.state_saves = {
                sequence.row: {save.position: save.slot for save in saves}
                for sequence, saves in plan.state_saves.items()
                if sequence.row is not None
            }
        for failure in failures:
            fail(*failure)
        return step, draw_indices

    def _decodes(self, plan: Plan, step: Step) -> Decodes:
        rows, token_ids = [], []
        for index, (sequence, position) in enumerate(
            zip(plan.decodes, plan.positions, strict=True)
        ):
            context, row = sequence.context, sequence.row
            if row is None or context.edited_from is not None:
                row = self._sync_row(sequence, step)
            rows.append(row)
            known = position < context.length
            token_ids.append(context.tokens[-1] if known else pending_token(sequence.draw_index))
            sequence.draw_index = index
        return Decodes(rows, plan.positions, token_ids)

    def _add_chunk(self, step: Step, chunk: Chunk, state: RequestState) -> int:
        """Writes a chunk into the step, and returns how many draws it adds."""
        sequence = chunk.sequence
        context = chunk.sequence.context
        start = chunk.start
        end = chunk.end
        draws = (
            state.search.draws(sequence, len(chunk.drafts)) if chunk.final and state.search else []
        )
        row = self._sync_row(sequence, step)
        if chunk.task:
            step.tasks.append((row, chunk.task))
        if end > start:
            token_ids = context.token_ids(start, end) + chunk.drafts
            pooled = chunk.final and sequence.request.embeds
            prompt = context.prompt_parts(start, end)
            step.spans.append(Span(row, start, token_ids, prompt, draws, len(chunk.drafts), pooled))
        if scores := chunk.scores:  # a token is scored from the hidden state of the one before
            slots = [context.slot(position - 1) for position in scores]
            targets = context.token_ids(scores.start, scores.stop)
            step.scorings.append(Scoring(row, slots, targets, state.top_prompt_logprobs))
        return len(draws)

    def _sync_row(self, sequence: Sequence, step: Step) -> int:
        """Bring the sequence's row up to date, or give it one."""
        context = sequence.context
        if sequence.row is None:
            sequence.row = self._free_rows.pop()
            step.added.append(self._new_row(sequence, sequence.row))
            context.edited_from = 0
        if (first := context.edited_from) is not None:
            blocks = [table.blocks[first:] for table in context.tables]
            step.table_edits.append(TableEdit(sequence.row, first, blocks, context.dropped))
            context.edited_from = None
        return sequence.row

    def _new_row(self, sequence: Sequence, row: int) -> NewRow:
        request, context = sequence.request, sequence.context
        search = self._states[request].search
        sampling = search.sampling if search else _NO_SAMPLING
        new = NewRow(row, sampling, sequence.choice, request.prompt_length)
        if states := self._queues.cache.states:
            new.state = states.slot(context)
        if request.adapter:
            new.adapter_slot, new.adapter = self._queues.adapters.slot_for(request.adapter)
        if request.images:
            new.images = request.images.images
        if window := context.sink_window:
            new.sinks, new.window = window.sinks, window.window
        if sampling.penalties:
            new.history = np.array(context.tokens[-new.window :], np.int32)
            new.history_start = context.length - len(new.history)
        return new
