"""Which LoRA slot each row of the persistent batch uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from headrace.engine.backends.batch import Batch
from headrace.engine.backends.lora import NO_SLOT
from headrace.engine.checkpoints.adapters.adapter import Adapter
from headrace.engine.models.lora_targets import AdaptedLinears
from headrace.engine.worker.step import Decodes, Span, Step


class AdapterRows:
    def __init__(self, linears: AdaptedLinears) -> None:
        self._linears = linears
        self._slots: dict[int, int] = {}  # of the rows that have one
        # Kept until a load has worked, so that no failed step can leave a slot half written.
        self._unloaded: dict[int, Adapter] = {}

    def update(self, step: Step) -> None:
        for row in step.removed:
            self._slots.pop(row, None)
        for new in step.added:
            self._slots.pop(new.row, None)
            if new.adapter_slot is not None:
                self._slots[new.row] = new.adapter_slot
                if new.adapter:
                    self._unloaded[new.adapter_slot] = new.adapter

    @contextmanager
    def applied(self, decodes: Decodes, spans: Sequence[Span], batch: Batch) -> Iterator[None]:
        """Only within it, so that the head and a draft model run as they do without adapters."""
        rows = decodes.rows + [span.row for span in spans] if self._slots else []
        slots = [self._slots.get(row, NO_SLOT) for row in rows]
        if used := set(slots) - {NO_SLOT}:
            for slot in used & self._unloaded.keys():
                self._linears.load(slot, self._unloaded[slot])
                del self._unloaded[slot]
            self._linears.bank.select(np.array(slots, np.int32).repeat(np.diff(batch.starts)))
        try:
            yield
        finally:
            self._linears.bank.select(None)
