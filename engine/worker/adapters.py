"""Which LoRA slot each row of the persistent batch uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from headrace.engine.backends.batch import Batch, Ints
from headrace.engine.backends.lora import NO_SLOT
from headrace.engine.checkpoints.adapters.adapter import HEAD, Adapter
from headrace.engine.models.lora_targets import AdaptedLinears
from headrace.engine.worker.step import Decodes, Span, Step


class AdapterRows:
    def __init__(self, linears: AdaptedLinears) -> None:
        self._linears = linears
        self._slots: dict[int, int] = {}  # of the rows that have one
        # Kept until a load has worked, so that no failed step can leave a slot half written.
        self._unloaded: dict[int, Adapter] = {}
        self._plain_heads: set[int] = set()  # the slots whose adapters leave the head alone

    def update(self, step: Step) -> None:
        for row in step.removed:
            self._slots.pop(row, None)
        for new in step.added:
            self._slots.pop(new.row, None)
            if new.adapter_slot is not None:
                self._slots[new.row] = new.adapter_slot
                if new.adapter:
                    self._unloaded[new.adapter_slot] = new.adapter
                    self._plain_heads.discard(new.adapter_slot)
                    if HEAD not in new.adapter.modules:
                        self._plain_heads.add(new.adapter_slot)

    def of_tokens(self, decodes: Decodes, spans: Sequence[Span], batch: Batch) -> Ints | None:
        """The slot of each token of the batch, or None if no token has one."""
        rows = decodes.rows + [span.row for span in spans] if self._slots else []
        slots = [self._slots.get(row, NO_SLOT) for row in rows]
        if set(slots) <= {NO_SLOT}:
            return None
        return np.array(slots, np.int32).repeat(np.diff(batch.starts))

    def of_row(self, row: int, tokens: int) -> Ints | None:
        """The same, for so many tokens of one row."""
        return np.full(tokens, self._slots[row], np.int32) if row in self._slots else None

    def for_head(self, slots: Ints | None) -> Ints | None:
        """These slots if any of them adapts the head, and otherwise None."""
        if slots is None or set(slots.tolist()) - {NO_SLOT} <= self._plain_heads:
            return None
        return slots

    @contextmanager
    def applied(self, slots: Ints) -> Iterator[None]:
        """Only within it, so that a draft model runs as it does without adapters."""
        for slot in [slot for slot in self._unloaded if slot in slots]:
            self._linears.load(slot, self._unloaded[slot])
            del self._unloaded[slot]
        self._linears.bank.select(slots)
        try:
            yield
        finally:
            self._linears.bank.select(None)
