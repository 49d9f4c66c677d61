"""A backend that holds one rank's share of a model, and completes its results with the others'.

Blocks cut their own weights, and say where ranks must add theirs up. What is left for this class is
the vocabulary, which it cuts for every model alike.
"""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend, TrialStep
from headrace.engine.backends.layers import Linear
from headrace.engine.backends.parallel.group import RankGroup
from headrace.engine.backends.quantized import Weight


@dataclass(eq=False)
class ShardedTable(Linear):
    """The rows of a share of the vocabulary. `outputs` counts all of it."""

    local: Linear


class ShardedBackend:
    """Stands in for a `Backend`: what is not defined here is `local`'s."""

    def __init__(self, local: Backend, group: RankGroup) -> None:
        self.local = local
        self.group = local.collectives = group
        self.shard = group.shard

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def pack_table(self, table: Weight, *, lookup: bool = False) -> Linear:
        vocabulary, width = table.shape
        own = self.local.pack_table(table[self.shard.tokens(vocabulary)], lookup=lookup)
        return ShardedTable(width, vocabulary, own)

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        assert isinstance(table, ShardedTable)
        rows = token_ids - self.shard.tokens(table.outputs).start
        held = rows.clamp(0, table.local.outputs - 1)
        own = self.local.embed(table.local, held, scale)
        return self.group.sum(own.masked_fill_((rows != held)[:, None], 0))

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """All of them on every rank, so that each draws the same tokens for the next step."""
        if not isinstance(head, ShardedTable):
            return self.local.logits(hidden, head)
        own = self.local.logits(hidden, head.local)
        if padding := self.shard.most_tokens(head.outputs) - own.shape[1]:
            own = F.pad(own, (0, padding))
        return self.group.gather(own).transpose(0, 1).flatten(1)[:, : head.outputs].contiguous()

    def cache_budget(self, largest_step: TrialStep) -> tuple[int, int]:
        """A block has the same number on every rank, so the poorest decides."""
        usual, most = self.group.least(*self.local.cache_budget(largest_step))
        sharing = 1 if self.local.is_gpu else self.shard.size
        return usual // sharing, most // sharing
