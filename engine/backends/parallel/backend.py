"""A backend that holds one rank's share of a model, and completes its results with the others'.

Only weights of the types below involve other ranks. Any other is whole on every rank, or gives a
share of a layer's outputs, and goes to the rank's own backend as it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import Backend, Experts
from headrace.engine.backends.layers import Activation, Expert, Linear, Norm, Router
from headrace.engine.backends.operations import Stack
from headrace.engine.backends.parallel.group import RankGroup
from headrace.engine.backends.quantized import Weight, columns


@dataclass(eq=False)
class PartialLinear(Linear):
    """Takes a share of the inputs, so its result is one term of a sum across ranks."""

    local: Linear


@dataclass(eq=False)
class PartialExperts(Experts):
    """The whole router, and a share of every expert's width."""

    local: Experts


@dataclass(eq=False)
class ShardedTable(Linear):
    """The rows of a share of the vocabulary. `outputs` counts all of it."""

    local: Linear


class ShardedBackend:
    """Stands in for a `Backend`: what is not defined here is `local`'s."""

    def __init__(self, local: Backend, group: RankGroup) -> None:
        self.local = local
        self.group = group
        self.shard = group.shard

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        return self.pack_table(weight, lookup=True) if lookup else self.local.pack(weight, bias)

    def pack_table(self, table: Weight, *, lookup: bool = False) -> Linear:
        """An embedding or a head."""
        vocabulary, width = table.shape
        own = self.local.pack(table[self.shard.tokens(vocabulary)], lookup=lookup)
        return ShardedTable(width, vocabulary, own)

    def pack_experts(
        self, router: Router, experts: Sequence[Expert], activation: Activation
    ) -> Experts:
        own = self.local.pack_experts(router, [self._cut(each) for each in experts], activation)
        return PartialExperts(own.chosen, own.renormalize, own)

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        assert isinstance(table, ShardedTable)
        rows = token_ids - self.shard.tokens(table.outputs).start
        held = rows.clamp(0, table.local.outputs - 1)
        own = self.local.embed(table.local, held, scale)
        return self.group.sum(own.masked_fill_((rows != held)[:, None], 0))

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        if isinstance(weight, PartialLinear):
            return self.group.sum(self.local.linear(x, weight.local))
        return self.local.linear(x, weight)

    def project_residual(
        self, x: Tensor, weight: Linear, residual: Tensor, norm: Norm, branch_norm: Norm | None
    ) -> Tensor:
        if not isinstance(weight, PartialLinear):
            return self.local.project_residual(x, weight, residual, norm, branch_norm)
        branch = self.linear(x, weight)
        residual += branch if branch_norm is None else self.local.norm(branch, branch_norm)
        return self.local.norm(residual, norm)

    def mix_experts(self, x: Tensor, experts: Experts, residual: Tensor, norm: Norm) -> Tensor:
        assert isinstance(experts, PartialExperts)
        own = torch.zeros_like(residual)
        self.local.mix_experts(x, experts.local, own, norm)
        residual += self.group.sum(own)
        return self.local.norm(residual, norm)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """All of them on every rank, so that each draws the same tokens for the next step."""
        if not isinstance(head, ShardedTable):
            return self.local.logits(hidden, head)
        own = self.local.logits(hidden, head.local)
        if padding := self.shard.most_tokens(head.outputs) - own.shape[1]:
            own = F.pad(own, (0, padding))
        return self.group.gather(own).transpose(0, 1).flatten(1)[:, : head.outputs].contiguous()

    def compile(self, stack: Stack) -> Stack:
        """A CUDA graph can hold a collective, and the CPU backend's programs cannot."""
        return stack if self.local.name == "cpu" else self.local.compile(stack)

    def cache_budget(self, largest_step: Callable[[], None]) -> tuple[int, int]:
        """A block has the same number on every rank, so the poorest decides."""
        usual, most = self.group.least(*self.local.cache_budget(largest_step))
        sharing = 1 if self.local.is_gpu else self.shard.size
        return usual // sharing, most // sharing

    def _cut(self, expert: Expert) -> Expert:
        own, down = self.shard.neurons(len(expert.gate)), expert.down
        if isinstance(down, Tensor) and mxfp4.is_packed(down):
            down = down[:, own.start // mxfp4.BLOCK : own.stop // mxfp4.BLOCK]
        else:
            down = columns(down, own.start, own.stop)
        first, second = expert.gate_up_bias, expert.down_bias
        return Expert(
            expert.gate[own],
            expert.up[own],
            down,
            None if first is None else first.unflatten(0, (2, -1))[:, own].flatten(),
            second if second is None or self.shard.rank == 0 else torch.zeros_like(second),
        )
