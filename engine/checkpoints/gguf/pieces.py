"""Rows of a GGUF tensor, which are read as one of transformers' weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from headrace.engine.backends.quantized import Fp8Weight, IntegerWeight, Weight
from headrace.engine.checkpoints.gguf import blocks
from headrace.engine.checkpoints.gguf.container import Bytes, TensorInfo
from headrace.engine.checkpoints.gguf.translation import Order
from headrace.engine.errors import StartupError


@dataclass(frozen=True)
class Piece:
    """Blocks never cross rows, so rows are cut and reordered as bytes, whatever their type."""

    tensor: TensorInfo
    shape: tuple[int, ...]
    span: range  # of the tensor's rows; a vector's rows are its values
    order: Order | None = None  # of those rows
    columns: Order | None = None  # each input's place in a row
    adjust: Callable[[Tensor], Tensor] | None = None  # undoes what the converter did to the values
    is_expert: bool = False
    scales: TensorInfo | None = None  # float32 factors: one for the tensor, or for each expert

    @classmethod
    def of(cls, tensor: TensorInfo) -> "Piece":
        if len(tensor.shape) == 1 and tensor.type in blocks.FLOATS:
            return cls(
                replace(tensor, shape=(*tensor.shape, 1)), tensor.shape, range(*tensor.shape)
            )
        return cls(tensor, tensor.shape, range(tensor.rows))

    def split(self, *sizes: int) -> list["Piece"]:
        starts = np.cumsum([0, *sizes]).tolist()
        return [
            replace(self, shape=(size, *self.shape[1:]), span=self.span[start : start + size])
            for start, size in zip(starts, sizes, strict=False)
        ]

    def experts(self) -> list["Piece"]:
        """From [experts, N, K], or from biases [experts, N]."""
        if len(self.shape) == 2:
            return [
                replace(each, shape=self.shape[1:]) for each in self.split(*[1] * self.shape[0])
            ]
        count, outputs, inputs = self.shape
        matrix = replace(self, shape=(count * outputs, inputs), is_expert=True)
        return matrix.split(*[outputs] * count)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stays_packed(self) -> bool:
        kind = self.tensor.type
        is_plain_expert = self.is_expert and not self.scales
        has_layout = kind in blocks.PACKED and (kind != Type.MXFP4 or is_plain_expert)
        return has_layout and len(self.shape) == 2 and not self.adjust

    def loaded_bytes(self, itemsize: int) -> int:
        if self.stays_packed:
            return self.shape[0] * self.tensor.row_bytes
        return self.size * itemsize

    def matrix(self) -> Weight:
        if not self.stays_packed:
            return self.values()
        weight = blocks.keep_packed(self._bytes(), self.tensor.type)
        if self.scales:
            weight = blocks.scaled(weight, self._factor(self.scales))
        if self.columns is None:
            return weight
        if isinstance(weight, Fp8Weight):
            return replace(weight, values=weight.values[:, self.columns])
        assert isinstance(weight, IntegerWeight)  # whose blocks they cut across
        return replace(weight, order=torch.from_numpy(self.columns.argsort()))

    def values(self) -> Tensor:
        values = blocks.widen(self._bytes(), self.tensor.type)
        if self.scales:
            values = values.float() * self._factor(self.scales)
        if self.columns is not None:
            values = values[:, self.columns]
        return (self.adjust(values.float()) if self.adjust else values).reshape(self.shape)

    def _factor(self, scales: TensorInfo) -> float:
        factors = scales.map().view(np.float32).ravel()
        factor = float(factors[self.span.start * len(factors) // self.tensor.rows])
        if not math.isfinite(factor):
            raise StartupError(f"{scales.path} has a {scales.name} that is not a finite number")
        return factor

    def _bytes(self) -> Bytes:
        rows = self.tensor.map(self.span)
        if self.order is not None:
            rows = rows[self.order]
        if len(self.shape) == 2 and not self.adjust and self.shape[0] > len(rows):
            rows = np.pad(rows, [(0, self.shape[0] - len(rows)), (0, 0)])  # zeros, in every type
        return rows
