"""LoRA slots on the native kernels. See csrc/lora.h."""

from collections.abc import Sequence

import torch

from headrace.engine.backends.batch import Ints
from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.arrays import weight_array
from headrace.engine.backends.lora import LoraBank, LoraSlots, LowRank


class CpuBank(LoraBank):
    def __init__(self, machine: _native.Machine, dtype: torch.dtype, slots: int) -> None:
        format = _native.Format.float32 if dtype == torch.float32 else _native.Format.bfloat16
        self._native = _native.LoraBank(machine, format, slots)

    def add(self, inputs: int, widths: Sequence[int], *, gated: bool) -> LoraSlots:
        return CpuSlots(_native.LoraSlots(self._native, inputs, widths, gated))

    def select(self, slots: Ints | None) -> None:
        self._native.select(slots)


class CpuSlots(LoraSlots):
    def __init__(self, native: _native.LoraSlots) -> None:
        self.native = native

    def load(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        self.native.load(
            slot, [p and (weight_array(p.a), weight_array(p.b), p.scale) for p in parts]
        )
