"""Block tables that stay on the device, so that a step sends only the entries that changed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Ints
from headrace.engine.backends.block_tables import BlockTables
from headrace.engine.backends.cuda.transfer import upload


class DeviceTables(BlockTables):
    """They start at their full width, because graphs hold the address of the device's copy."""

    def __init__(self, groups: int, rows: int, width: int, device: torch.device) -> None:
        super().__init__(groups, rows, width)
        self._copy = torch.zeros(self.array.size, dtype=torch.int32, device=device)
        self._changed: list[int] = []  # flat indices

    def clear(self, row: int) -> None:
        """No query sees an entry that is left over."""

    def write(self, row: int, first: int, blocks: Sequence[Sequence[int]]) -> None:
        super().write(row, first, blocks)
        _, rows, width = self.array.shape
        for group, own in enumerate(blocks):
            start = (group * rows + row) * width + first
            self._changed += range(start, start + len(own))

    def select(self, rows: Ints, width: int) -> tuple[Ints, Ints | None]:
        return self.array, rows

    def on_device(self) -> Tensor:
        """Returns the device's flat copy, with every change queued."""
        if len(self._copy) != self.array.size:  # widened after all: steps then run without graphs
            self._copy = upload([self.array], self._copy.device).parts[0].flatten()
        elif self._changed:
            changed = np.array(self._changed, np.int32)
            at, entries = upload([changed, self.array.take(changed)], self._copy.device).parts
            self._copy[at] = entries
        self._changed.clear()
        return self._copy
