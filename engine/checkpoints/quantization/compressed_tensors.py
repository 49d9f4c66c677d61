"""compressed-tensors, which llm-compressor writes: FP8, NVFP4, int8, or packed integers."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.engine.backends import nvfp4
from headrace.engine.backends.quantized import Bits, IntegerWeight, Scales
from headrace.engine.checkpoints.quantization.base import (
    FLOATS,
    Config,
    Entry,
    Format,
    Grid,
    Tensors,
    pattern,
)
from headrace.engine.checkpoints.quantization.fp8 import fp8_entry
from headrace.engine.checkpoints.quantization.nvfp4 import nvfp4_entry
from headrace.engine.checkpoints.quantization.words import codes_of, unpack, word_count
from headrace.engine.errors import StartupError

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
)
_FOLDED_IN = ("weight_input", "weight_output")  # transforms that leave nothing to do at run time


class _Scheme(NamedTuple):
    is_float: bool
    bits: int
    rows: int | None  # that share a scale; None: all
    group: int | None
    symmetric: bool
    act_order: bool

    @classmethod
    def read(cls, weights: Config) -> "_Scheme":
        is_float = weights.choice(("type",), ("int", "float"), "int") == "float"
        bits = weights.choice(("num_bits",), (4, 8) if is_float else range(1, 9), 8)
        symmetric = weights.choice(("symmetric",), (True,) if is_float else (True, False), True)
        if is_float and bits == 4:
            weights.choice(("group_size",), (nvfp4.GROUP,))
            weights.choice(("strategy",), ("tensor_group",), "tensor_group")
            weights.choice(("actorder",), (False, "weight", "static"), False)
            return cls(is_float, bits, 1, nvfp4.GROUP, symmetric, act_order=False)
        implied = {None: "tensor", -1: "channel"}.get(weights.values.get("group_size"), "group")
        strategy = weights.choice(("strategy",), ("tensor", "channel", "group", "block"), implied)
        rows, group = None if strategy == "tensor" else 1, None
        if strategy == "group":
            group = weights.group_size("group_size")
        elif strategy == "block":
            rows, group = weights.block("block_structure")
        act_order = weights.values.get("actorder") in (True, "group", "dynamic")
        if is_float and act_order:
            raise weights.lacking("FP8 in act-order groups")
        return cls(is_float, bits, rows, group, symmetric, act_order and group is not None)


class CompressedTensors(Format):
    name = "compressed-tensors"

    def __init__(self, config: Config) -> None:
        config.inner("sparsity_config").choice(("format",), ("dense",), "dense")
        _check_transforms(config.inner("transform_config").inner("config_groups"))
        if "quantization_config" in config.values:  # as the first releases nested it
            config = config.inner("quantization_config")
        groups = config.inner("config_groups")
        self._schemes: dict[str, _Scheme] = {}  # by target
        for group in map(groups.inner, groups.values):
            if "weights" in group.values:
                config.overridden(group).choice(("format",), _FORMATS)
                scheme = _Scheme.read(group.inner("weights"))
                self._schemes |= dict.fromkeys(group.values.get("targets") or ["Linear"], scheme)
        self._patterns = [
            (pattern(target.removeprefix("re:")), scheme)
            for target, scheme in sorted(self._schemes.items())
            if target.startswith("re:")
        ]

    def weight_of(self, tensor: str, tensors: Tensors) -> str | None:
        marks = tensor.endswith((".weight_packed", ".weight_scale"))
        return tensor.rpartition("_")[0] if marks else None

    def entry(self, weight: str, tensors: Tensors) -> Entry:
        scheme = self._scheme(weight.removesuffix(".weight"))
        if scheme.symmetric and f"{weight}_zero_point" in tensors:  # early releases kept these
            tensors.shape(f"{weight}_zero_point", "I8", "F8_E4M3", ranks=None)
        if scheme.is_float and scheme.bits == 4:
            codes, levels, scale = (f"{weight}_{n}" for n in ("packed", "scale", "global_scale"))
            return nvfp4_entry(codes, levels, tensors, over=scale)
        if scheme.is_float:
            return fp8_entry(weight, f"{weight}_scale", tensors, scheme.rows, scheme.group)
        stored = _Integers(weight, scheme, tensors)
        return Entry(stored.grid.shape, stored.grid.nbytes(stored.bits), stored.read)

    def _scheme(self, module: str) -> _Scheme:
        """A target is a name, a pattern or a class, and they count in that order."""
        if len(distinct := set(self._schemes.values())) == 1:  # however modules have been renamed
            return distinct.pop()
        matching = (scheme for target, scheme in self._patterns if target.match(module))
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        if scheme := self._schemes.get(module) or next(matching, self._schemes.get(kind)):
            return scheme
        raise StartupError(f"{module} is quantized, but no target in quantization_config names it")


class _Integers:
    """Signed codes and zeros: int8 as they are, or packed with half of their range added."""

    def __init__(self, weight: str, scheme: _Scheme, tensors: Tensors) -> None:
        self._at, self._scheme, self._tensors = weight, scheme, tensors
        self._packed = weight not in tensors
        self.bits = scheme.bits if self._packed else 8
        if self._packed:
            outputs, words = tensors.shape(f"{weight}_packed", "I32")
            inputs = words * 32 // self.bits  # `read` checks it: a header has no `weight_shape`
            tensors.check(f"{weight}_shape", [(2,)], "I64", "I32")
        else:
            outputs, inputs = tensors.shape(weight, "I8")
        self.grid = grid = Grid.of(outputs, inputs, scheme.rows, scheme.group)
        tensors.check(f"{weight}_scale", grid.stored_shapes, *FLOATS)
        if not scheme.symmetric:
            zeros = f"{weight}_zero_point"
            if self._packed and zeros in tensors and tensors.headers[zeros].dtype == "I32":
                tensors.check(zeros, [(word_count(grid.blocks[0], self.bits), grid.groups)], "I32")
            else:
                tensors.check(zeros, grid.stored_shapes, "I8")
        self._indexed = scheme.act_order or f"{weight}_g_idx" in tensors
        if self._indexed:
            tensors.check(f"{weight}_g_idx", [(inputs,)], "I32", "I64")

    def read(self) -> IntegerWeight:
        at, grid, tensors = self._at, self.grid, self._tensors
        scales = Scales(grid.by_row(tensors.scales(f"{at}_scale")), grid.group)
        weight = IntegerWeight(grid.shape[1], grid.group, self._codes(), scales, 1 << self.bits - 1)
        if not self._scheme.symmetric:
            weight = replace(weight, zeros=grid.by_row(self._zeros()))
        elif f"{at}_zero_point" in tensors and tensors.read(f"{at}_zero_point").any():
            raise StartupError(f"{at}_zero_point is not 0, but quantization_config is symmetric")
        if not self._indexed or (tensors.read(f"{at}_g_idx") == -1).all():  # never filled in
            return weight
        return weight.regrouped(tensors.groups(f"{at}_g_idx", grid.groups))

    def _codes(self) -> Bits:
        at, tensors = self._at, self._tensors
        if not self._packed:
            return Bits(tensors.read(at).view(torch.uint8) ^ 128, 8)
        if (stated := tensors.read(f"{at}_shape").tolist()) != list(self.grid.shape):
            raise StartupError(
                f"{at}_shape says {stated}, but {at}_packed holds {list(self.grid.shape)}"
            )
        return codes_of(tensors.read(f"{at}_packed"), self.bits, self.grid.shape[1])

    def _zeros(self) -> Tensor:
        zeros = self._tensors.read(f"{self._at}_zero_point")
        if zeros.dtype == torch.int32:  # packed along N
            return unpack(zeros.T, self.bits, self.grid.blocks[0]).T
        return (zeros.short() + (1 << self.bits - 1)).to(torch.uint8)


def _check_transforms(groups: Config) -> None:
    for group in map(groups.inner, groups.values):
        for step in group.values.get("apply", ()):
            if step.get("location") not in _FOLDED_IN:
                raise group.lacking("transforms of activations")
