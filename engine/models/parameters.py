"""How a block declares its weights: their shapes in a checkpoint, and this rank's part of each.

Loading, LoRA's targets, the cost of a token, memory and the check of a GGUF file all follow from
these declarations, so a model can be sized and refused before any weight is downloaded.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.engine.checkpoints.gguf.translation import ExpectedTensor


@dataclass(frozen=True)
class Matrix:
    """A linear module, whose weight may be quantized, and which may have a bias."""

    outputs: int
    inputs: int
    rows: tuple[slice, ...] = ()  # this rank's runs of outputs; none: all of them
    columns: slice | None = None  # this rank's inputs, so that its result is a partial sum
    experts: int = 0  # or heads: there are so many, each with its number for `{}` in the name
    uses: int = 1  # how many of them a token is multiplied by: 0 for a table

    def tensors(self, name: str) -> list[ExpectedTensor]:
        stack = (self.experts,) if self.experts else ()
        return [
            ExpectedTensor(f"{name}.weight", (*stack, self.outputs, self.inputs)),
            ExpectedTensor(f"{name}.bias", (*stack, self.outputs), optional=True),
        ]


@dataclass(frozen=True)
class Vector:
    """A small tensor of any shape, which is held in float32."""

    shape: tuple[int, ...]
    rows: tuple[slice, ...] = ()  # this rank's runs of its first dimension; none: all
    optional: bool = False

    def tensors(self, name: str) -> list[ExpectedTensor]:
        return [ExpectedTensor(name, self.shape, self.optional)]


@dataclass(frozen=True)
class MappedRows:
    """A table that stays in its file, and so takes no memory. Every rank reads all of it."""

    count: int
    width: int

    def tensors(self, name: str) -> list[ExpectedTensor]:
        return [ExpectedTensor(f"{name}.weight", (self.count, self.width))]


Parameter = Matrix | Vector | MappedRows


def side_by_side(*parts: tuple[int, slice]) -> tuple[slice, ...]:
    """A rank's rows of a weight that joins several, from each one's whole size and own rows."""
    runs, offset = [], 0
    for size, own in parts:
        runs.append(slice(offset + own.start, offset + own.stop))
        offset += size
    return tuple(runs)


def by_part(rows: Tensor, sizes: list[int]) -> list[Tensor]:
    """Each part's `rows`, in a weight that has all of one head's parts and then the next's."""
    return [part.flatten() for part in torch.split(rows.view(-1, sum(sizes)), sizes, dim=1)]


def dotted(*names: str) -> str:
    return ".".join(filter(None, names))
