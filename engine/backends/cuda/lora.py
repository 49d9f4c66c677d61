"""LoRA slots on a GPU. Every buffer keeps its address, so that graphs can replay the kernels."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Ints
from headrace.engine.backends.cuda import transfer
from headrace.engine.backends.cuda.kernels.lora import RANK_BLOCK, TILE, Factors, add_low_rank
from headrace.engine.backends.layers import Linear
from headrace.engine.backends.lora import NO_SLOT, LoraBank, LoraSlots, LowRank
from headrace.engine.backends.operations import CompiledStack, StagedBatch


class DeviceBank(LoraBank):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, slots: int, rank: int, tokens: int
    ) -> None:
        self.dtype, self.slots = dtype, slots
        self.rank = rank + -rank % RANK_BLOCK
        self.in_use = False
        size = 1 + self.most_tiles(tokens) * (1 + TILE)
        self.table = torch.zeros(size, dtype=torch.int32, device=device)  # see `add_low_rank`

    def add(self, inputs: int, widths: Sequence[int], *, gated: bool) -> LoraSlots:
        return DeviceSlots(self, inputs, widths)

    def select(self, slots: Ints | None) -> None:
        self.in_use = slots is not None
        if slots is not None:
            tiles = self._cut_tiles(slots)
            table = np.append(np.int32(len(tiles)), tiles)
            self.table[: len(table)].copy_(transfer.upload([table], self.table.device).parts[0])

    def most_tiles(self, tokens: int) -> int:
        return min(tokens, tokens // TILE + self.slots)

    def either(self, compile: Callable[[], CompiledStack]) -> CompiledStack:
        """A step without adapters replays graphs of its own, which have none of their kernels."""
        stacks = compile(), compile()

        def run(residual: Tensor, batch: StagedBatch) -> Tensor:
            return stacks[self.in_use](residual, batch)

        return run

    def _cut_tiles(self, slots: Ints) -> Ints:
        """[tiles, 1 + TILE]"""
        tokens = np.argsort(slots, kind="stable")[np.count_nonzero(slots == NO_SLOT) :]
        own = slots[tokens]
        if len(own) and not 0 <= own[0] <= own[-1] < self.slots:
            raise ValueError("there is no such slot")  # on the device, it would end the context
        places = (np.arange(len(own)) - own.searchsorted(own)) % TILE
        numbers = np.cumsum(places == 0) - 1
        tiles = np.full((np.count_nonzero(places == 0), 1 + TILE), -1, np.int32)
        tiles[numbers, 0], tiles[numbers, 1 + places] = own, tokens
        return tiles


class DeviceSlots(LoraSlots):
    def __init__(self, bank: DeviceBank, inputs: int, widths: Sequence[int]) -> None:
        self.bank = bank
        self._bounds = [0, *accumulate(widths)]
        zeros, parts = bank.table.new_zeros, len(widths)
        self._factors = Factors(
            zeros(bank.slots, parts, bank.rank, inputs, dtype=bank.dtype),
            zeros(bank.slots, sum(widths), bank.rank, dtype=bank.dtype),
            zeros(bank.slots, parts),
            zeros(bank.slots, parts, dtype=torch.float32),
            bank.table.new_tensor(self._bounds),
            max(widths),
        )

    def load(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        factors = self._factors
        a, b = factors.a[slot].zero_(), factors.b[slot].zero_()
        for index, part in enumerate(parts):
            if part:
                first, end = self._bounds[index : index + 2]
                a[index, : len(part.a)].copy_(part.a, non_blocking=True)
                b[first:end, : len(part.a)].copy_(part.b, non_blocking=True)
        ranks = torch.tensor([len(part.a) if part else 0 for part in parts], dtype=torch.int32)
        scales = torch.tensor([part.scale if part else 0.0 for part in parts])
        factors.ranks[slot].copy_(ranks, non_blocking=True)
        factors.scales[slot].copy_(scales, non_blocking=True)

    def add_to(self, y: Tensor, x: Tensor, *, alternate: bool = False) -> None:
        tiles = self.bank.most_tiles(len(x))
        add_low_rank(y, x, self._factors, self.bank.table, tiles, alternate=alternate)


def slots_in_use(linear: Linear) -> DeviceSlots | None:
    slots = linear.lora
    return slots if isinstance(slots, DeviceSlots) and slots.bank.in_use else None


def adapted(y: Tensor, x: Tensor, linear: Linear) -> Tensor:
    """Adds to `y`, which the linear made of `x`, what the selected adapters make of it."""
    if slots := slots_in_use(linear):
        slots.add_to(y, x)
    return y
