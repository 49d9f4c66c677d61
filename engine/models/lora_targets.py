"""Where a checkpoint's modules went among the packed linears, so that adapters can follow them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Linear
from headrace.engine.backends.lora import LowRank
from headrace.engine.checkpoints.adapters.adapter import Adapter


class Part(NamedTuple):
    """A run of a linear's outputs that comes from one module."""

    module: str
    shape: tuple[int, int]  # of the whole module
    rows: Tensor  # the module's outputs, in the linear's order
    columns: slice  # the module's inputs that the linear takes
    transposed: bool = False  # the linear has the transpose of that, so `rows` are its inputs

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.transposed else len(self.rows)

    def of(self, adapter: Adapter) -> LowRank | None:
        if (whole := adapter.modules.get(self.module)) is None:
            return None
        a, b = whole.a[:, self.columns], whole.b.index_select(0, self.rows)
        return LowRank(b.T, a.T, whole.scale) if self.transposed else LowRank(a, b, whole.scale)


class Target(NamedTuple):
    linear: Linear
    parts: Sequence[Part]
    gated: bool = False  # then the parts are gate and up


@cache
def every_row(count: int) -> Tensor:
    """Shared, since every model keeps its targets, with adapters or without."""
    return torch.arange(count, dtype=torch.int32)


def take_rows(parts: Sequence[Part], rows: Tensor) -> list[Part]:
    """The parts of a linear that keeps only these of their outputs, in this order."""
    owners = torch.cat([torch.full_like(part.rows, i) for i, part in enumerate(parts)])[rows]
    runs, lengths = owners.unique_consecutive(return_counts=True)
    taken = torch.cat([part.rows for part in parts])[rows].split(lengths.tolist())
    return [parts[i]._replace(rows=own) for i, own in zip(runs.tolist(), taken, strict=True)]


def module_shapes(targets: Sequence[Target]) -> Mapping[str, tuple[int, int]]:
    return {part.module: part.shape for target in targets for part in target.parts}


class AdaptedLinears:
    """Gives every target its slots. It must come before the model is bound to a cache."""

    def __init__(
        self, backend: Backend, targets: Sequence[Target], slots: int, rank: int, tokens: int
    ) -> None:
        self.bank = backend.lora_bank(slots, rank, tokens)
        self._targets = targets
        for linear, parts, gated in targets:
            widths = [part.outputs for part in parts]
            linear.lora = self.bank.add(linear.inputs, widths, gated=gated)

    def load(self, slot: int, adapter: Adapter) -> None:
        for linear, parts, _ in self._targets:
            assert linear.lora is not None
            linear.lora.load(slot, [part.of(adapter) for part in parts])
