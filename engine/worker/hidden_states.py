"""Each cached token's hidden states, in its slot of the first cache group.

With the final one, scoring a cached prompt needs only the head. A drafter starts from the last
token's, whether that came from a hit, a fork or a draft that was accepted.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch
from headrace.engine.models.base import Model
from headrace.engine.models.drafters.base import DeviceDrafter


def kept_width(model: Model, drafter: DeviceDrafter | None) -> int:
    """Counts a token's values: its final state, and then any others that the drafter needs."""
    return model.info.hidden_size + (drafter.state_width if drafter and drafter.taps else 0)


class HiddenStates:
    def __init__(
        self, model: Model, drafter: DeviceDrafter | None, blocks: int, block_size: int
    ) -> None:
        self.backend = backend = model.backend
        self._final_width, self._block_size = model.info.hidden_size, block_size
        self._state_width = drafter.state_width if drafter else 0
        size = (blocks * block_size, kept_width(model, drafter))
        self.table = torch.empty(size, dtype=backend.activation_dtype, device=backend.device)
        self.by_block = self.table.unflatten(0, (blocks, block_size))

    def store(self, batch: Batch, forwarded: Tensor) -> None:
        """`forwarded` is the result of `Model.forward`."""
        if forwarded.shape[1] > (width := self.table.shape[1]):
            forwarded = forwarded[:, :width]
        self.backend.store_rows(self.table, batch.slots[0], forwarded)

    def final_states(self, slots: list[int]) -> Tensor:
        rows = self.backend.load_rows(self.table, np.array(slots, np.int32))
        return rows[:, : self._final_width].contiguous()

    def previous_states(self, batch: Batch) -> Tensor:
        """Returns the drafter's, from one position before each token, or zeros if there is none."""
        owners = np.repeat(np.arange(len(batch.dropped)), np.diff(batch.starts))
        earlier = np.maximum(batch.positions - 1 - batch.dropped[owners], 0)
        index, offset = np.divmod(earlier, self._block_size)
        slots = batch.block_tables[0][batch.rows_of(owners), index] * self._block_size + offset
        states = self.backend.load_rows(self.table, slots)[:, -self._state_width :].float()
        if (firsts := np.flatnonzero(batch.positions == 0)).size:
            states.index_fill_(0, self.backend.upload(firsts.astype(np.int32)), 0)
        return states

    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, target in copies:
            self.by_block[target] = self.by_block[source]
