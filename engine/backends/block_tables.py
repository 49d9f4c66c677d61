"""The running sequences' block tables, which last from step to step."""

from collections.abc import Sequence

import numpy as np

from headrace.engine.backends.batch import Ints


class BlockTables:
    """A row for each place in the batch. Each step gets a copy of the rows that it needs."""

    def __init__(self, groups: int, rows: int, width: int = 1) -> None:
        self.array: Ints = np.zeros((groups, rows, width), np.int32)  # widened as needed

    def clear(self, row: int) -> None:
        self.array[:, row] = 0

    def write(self, row: int, first: int, blocks: Sequence[Sequence[int]]) -> None:
        """`blocks` has each group's entries from the index `first` on."""
        end, width = first + max(map(len, blocks)), self.array.shape[2]
        if end > width:
            self.array = np.pad(self.array, ((0, 0), (0, 0), (0, max(width, end - width))))
        for group, own in enumerate(blocks):
            self.array[group, row, first : first + len(own)] = own

    def select(self, rows: Ints, width: int) -> tuple[Ints, Ints | None]:
        """Returns a batch's `block_tables` and `table_rows`, with at least so many entries."""
        return np.ascontiguousarray(self.array[:, rows, :width]), None
