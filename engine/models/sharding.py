"""Cuts a decoder's weights for one rank of tensor parallelism, and says which sizes can work."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Linear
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

    def rows_of(self, values: Tensor) -> Tensor:
        """Of anything that has an entry for each row."""
        return torch.cat([values[run] for run in self.rows]) if self.rows else values


class ShardPlan:
    """The cut of each matrix, by its name. On a single rank, nothing is cut.

    A block is planned before it is read. What is never planned stays whole on every rank.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.shard = backend.shard if isinstance(backend, ShardedBackend) else Shard()
        self._cuts: dict[str, Cut] = {}

    def attention(
        self, at: str, heads: int, kv_heads: int, size: int, *, gated: bool = False
    ) -> tuple[int, int]:
        """Returns this rank's heads and KV heads. If `gated`, a head's gate follows its query."""
        shard = self.shard
        queries, keys = shard.heads(heads, size), shard.heads(kv_heads, size)
        fused = (queries, _after(heads * size, keys), _after((heads + kv_heads) * size, keys))
        self._plan(
            at,
            q_proj=Cut((shard.heads(heads, 2 * size) if gated else queries,)),
            k_proj=Cut((keys,)),
            v_proj=Cut((keys,)),
            qkv_proj=Cut(fused),
            o_proj=Cut(columns=queries),
        )
        return shard.head_count(heads), shard.head_count(kv_heads)

    def delta(
        self, at: str, key_heads: int, value_heads: int, key_dim: int, value_dim: int
    ) -> tuple[int, int]:
        """Returns this rank's key heads and value heads, of a gated delta layer."""
        shard, group, width = self.shard, value_heads // key_heads, key_heads * key_dim
        keys, values = shard.heads(key_heads, key_dim), shard.heads(value_heads, value_dim)
        channels = Cut((keys, _after(width, keys), _after(2 * width, values)))
        by_head = Cut((shard.heads(value_heads),))
        self._plan(
            at,
            in_proj_qkv=channels,
            in_proj_z=Cut((values,)),
            in_proj_qkvz=Cut((shard.heads(key_heads, 2 * key_dim + 2 * group * value_dim),)),
            in_proj_ba=Cut((shard.heads(value_heads, 2),)),
            out_proj=Cut(columns=values),
            **{"conv1d.weight": channels},
            **dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), by_head),
        )
        return shard.head_count(key_heads), shard.head_count(value_heads)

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
        return torch.zeros_like(bias) if cut.columns and self.shard.rank else cut.rows_of(bias)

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
