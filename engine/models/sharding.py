"""Cuts a decoder's weights for one rank of tensor parallelism, and says which sizes can work."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend, Linear
from headrace.engine.backends.parallel.backend import PartialLinear, ShardedBackend
from headrace.engine.backends.parallel.shard import Shard
from headrace.engine.backends.quantized import Weight, columns, concat


@dataclass(frozen=True)
class Cut:
    """A rank's part of one matrix: runs of its rows, or one run of its columns."""

    rows: tuple[slice, ...] = ()
    columns: slice | None = None

    def of(self, weight: Weight) -> Weight:
        """Cut before anything reads it, a view of a file leaves the rest on the disk."""
        if self.columns:
            return columns(weight, self.columns.start, self.columns.stop)
        return concat([weight[run] for run in self.rows]) if self.rows else weight


class ShardPlan:
    """The cut of each matrix, by its name. On a single rank, nothing is cut.

    A block is planned before it is read. What is never planned stays whole on every rank.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.shard = backend.shard if isinstance(backend, ShardedBackend) else Shard()
        self._cuts: dict[str, Cut] = {}

    def attention(self, at: str, heads: int, kv_heads: int, size: int) -> tuple[int, int]:
        """Returns this rank's numbers of heads and KV heads."""
        shard = self.shard
        queries, keys = shard.heads(heads, size), shard.heads(kv_heads, size)
        fused = (queries, _after(heads * size, keys), _after((heads + kv_heads) * size, keys))
        self._plan(
            at,
            q_proj=Cut((queries,)),
            k_proj=Cut((keys,)),
            v_proj=Cut((keys,)),
            qkv_proj=Cut(fused),
            o_proj=Cut(columns=queries),
        )
        return shard.head_count(heads), shard.head_count(kv_heads)

    def mlp(self, at: str, width: int) -> int:
        """Returns this rank's width."""
        own = self.shard.neurons(width)
        self._plan(
            at,
            gate_proj=Cut((own,)),
            up_proj=Cut((own,)),
            gate_up_proj=Cut((own, _after(width, own))),
            down_proj=Cut(columns=own),
        )
        return int(own.stop - own.start)

    def cut(self, name: str) -> Cut:
        return self._cuts.get(name, Cut())

    def bias(self, name: str, bias: Tensor) -> Tensor:
        """That of a sum across ranks is added by the first alone."""
        cut = self.cut(name)
        if cut.columns and self.shard.rank:
            return torch.zeros_like(bias)
        return torch.cat([bias[run] for run in cut.rows]) if cut.rows else bias

    def joined(self, name: str, packed: Linear) -> Linear:
        """Marks a linear whose result must be added to the other ranks'."""
        is_partial = self.cut(name).columns is not None
        return PartialLinear(packed.inputs, packed.outputs, packed) if is_partial else packed

    def head(self, table: Weight) -> Linear:
        backend = self._backend
        return (
            backend.pack_table(table)
            if isinstance(backend, ShardedBackend)
            else backend.pack(table)
        )

    def _plan(self, at: str, **cuts: Cut) -> None:
        if self.shard.size > 1:
            self._cuts |= {f"{at}.{name}": cut for name, cut in cuts.items()}


def _after(offset: int, run: slice) -> slice:
    return slice(offset + run.start, offset + run.stop)
