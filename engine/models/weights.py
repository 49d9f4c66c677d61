"""Reads the parameters that a block has declared, cuts them for this rank, and packs them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Activation, Linear, Rope
from headrace.engine.backends.quantized import Weight, columns, concat
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.models.lora_targets import Part, Target, every_row, take_rows
from headrace.engine.models.parameters import Matrix, Parameter, Vector, dotted


@dataclass(frozen=True)
class Weights:
    """Names are relative to one block. No more than one linear is ever held unpacked."""

    checkpoint: Checkpoint
    backend: Backend
    body: str  # what the checkpoint puts before the names of the decoder's weights
    with_adapters: bool = False  # LoRA is on
    block: str = ""
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    lora_targets: list[Target] = field(default_factory=list)  # of the whole model, so far

    def of(self, block: str, parameters: Mapping[str, Parameter]) -> "Weights":
        return replace(self, block=block, parameters=parameters)

    def stored_name(self, name: str) -> str:
        return dotted(self.body, self.block, name)

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.checkpoint

    def vector(self, name: str) -> Tensor:
        """Float32, on the device."""
        declared = self.parameters[name]
        assert isinstance(declared, Vector)
        whole = self.checkpoint.weight(self.stored_name(name), *declared.shape)
        return self._own_rows(whole, declared).to(self.backend.device, torch.float32, copy=True)

    def on_device(self, rope: Rope) -> Rope:
        device = self.backend.device
        axes = None if rope.axes is None else rope.axes.to(device)
        return replace(rope, frequencies=rope.frequencies.to(device), axes=axes)

    def matrix(self, name: str) -> Weight:
        declared = self._matrix(name)
        stored = self.stored_name(dotted(name, "weight"))
        return self.cut(self.checkpoint.matrix(stored, declared.outputs, declared.inputs), name)

    def cut(self, whole: Weight, name: str) -> Weight:
        """This rank's part. Cut before it is read, a view of a file leaves the rest on the disk."""
        declared = self._matrix(name)
        if self.backend.shard.size == 1:
            return whole
        if declared.columns:
            return columns(whole, declared.columns.start, declared.columns.stop)
        return concat([whole[run] for run in declared.rows]) if declared.rows else whole

    def cut_bias(self, whole: Tensor, name: str) -> Tensor:
        """That of a sum across ranks is added by the first alone."""
        declared = self._matrix(name)
        if declared.columns and self.backend.shard.rank:
            return torch.zeros_like(whole)
        return self._own_rows(whole, declared)

    def bias(self, *names: str) -> Tensor | None:
        """Of these modules, joined. One that has none counts as zeros if another has."""
        if not any(dotted(name, "bias") in self for name in names):
            return None

        def whole(name: str) -> Tensor:
            size, bias = self._matrix(name).outputs, dotted(name, "bias")
            stored = bias in self
            return (
                self.checkpoint.weight(self.stored_name(bias), size)
                if stored
                else torch.zeros(size)
            )

        return torch.cat([self.cut_bias(whole(name), name) for name in names])

    def linear(self, *names: str, rows: Tensor | None = None) -> Linear:
        """One linear from modules that share their input, and perhaps only these `rows` of it."""
        weight, bias = concat([self.matrix(name) for name in names]), self.bias(*names)
        parts = self.lora_parts(*names)
        if rows is not None:
            weight, parts = weight[rows], take_rows(parts, rows)
            bias = None if bias is None else bias[rows]
        packed = self.backend.pack(weight, bias)
        self.lora_targets.append(Target(packed, parts))
        return packed

    def gated_linear(self, activation: Activation, *names: str) -> Linear:
        """From the gate's module and up's, or from one that has the gate above up."""
        matrices = [self.matrix(name) for name in names]
        width = sum(map(len, matrices)) // 2
        gate, up = (half for matrix in matrices for half in matrix.split(width))
        packed = self.backend.pack_gated(gate, up, activation, self.bias(*names))
        parts = self.lora_parts(*names)
        halves = [take_rows(parts, rows)[0] for rows in every_row(2 * width).chunk(2)]
        self.lora_targets.append(Target(packed, halves, gated=True))
        return packed

    def lora_parts(self, *names: str) -> list[Part]:
        """This rank's share of each of these modules, for an adapter to follow."""
        parts = []
        for name in names:
            own = self._matrix(name)
            rows, shape = self._own_rows(every_row(own.outputs), own), (own.outputs, own.inputs)
            parts.append(Part(dotted(self.block, name), shape, rows, own.columns or slice(None)))
        return parts

    def _matrix(self, name: str) -> Matrix:
        declared = self.parameters[name]
        assert isinstance(declared, Matrix)
        return declared

    def _own_rows(self, values: Tensor, declared: Matrix | Vector) -> Tensor:
        if self.backend.shard.size == 1 or not declared.rows:
            return values
        return torch.cat([values[run] for run in declared.rows])
