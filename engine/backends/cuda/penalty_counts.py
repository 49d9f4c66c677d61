"""Keeps each sequence's token counts on the device, so that a step sends only its latest tokens."""

from typing import NamedTuple

import numpy as np
import torch

from headrace.engine.backends.batch import Ints
from headrace.engine.backends.sampling import Penalties

_UNSETTLED = 32  # latest tokens, which may be pending or drafts, and are counted afresh each step
_NOTHING = np.empty(0, np.int32)


class Counted(NamedTuple):
    """A history is counted in three parts: already kept, to be kept now, and for this step."""

    slot: int = -1
    kept: int = 0  # where the first part ends
    settled: int = 0  # and the second


class PenaltyCounts:
    """A slot is checked against the history that it is used for, so a stale one is never wrong."""

    def __init__(self, slots: int, vocab: int, device: torch.device) -> None:
        self.table = torch.zeros(slots, vocab, dtype=torch.int32, device=device)
        self._contents: dict[int, tuple[Ints, int]] = {}  # tokens, and where their output starts
        self._dirty: set[int] = set()

    def plan(self, penalties: Penalties, taken: set[int]) -> Counted:
        """The caller must launch the count, or else `forget`. One launch's rows share `taken`."""
        slot, history = penalties.owner, penalties.history
        if not 0 <= slot < len(self.table):
            return Counted()
        tokens, output_start = self._contents.get(slot, (_NOTHING, 0))
        kept = len(tokens)
        extends = min(penalties.output_start, kept) == output_start
        extends = extends and np.array_equal(history[:kept], tokens)
        if slot in taken:
            return Counted(slot, kept, kept) if extends else Counted()
        taken.add(slot)
        if slot in self._dirty and not (extends and kept):
            self.table[slot].zero_()
            self._dirty.remove(slot)
            kept = 0
        settled = max(kept, len(history) - _UNSETTLED)
        self._contents[slot] = history[:settled].copy(), min(penalties.output_start, settled)
        if settled:
            self._dirty.add(slot)
        return Counted(slot, kept, settled)

    def forget(self) -> None:
        self._contents.clear()
