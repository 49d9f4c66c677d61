"""The seam for LoRA adapters, and its plain-torch form.

A linear that has `LoraSlots` adds scale * B A x to each token's outputs, before any gate, with
the A and B of that token's slot. The product never reads the linear's own weight, so it is the
same over any layout. A token without a slot gets the bits that it would get with no adapters.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.batch import Ints

NO_SLOT = -1


class LowRank(NamedTuple):
    """What an adapter adds to one part of a linear. On the host, in any float type."""

    a: Tensor  # [rank, K]
    b: Tensor  # [the part's outputs, rank]
    scale: float


class LoraSlots(ABC):
    """One linear's share of every adapter that is on the device."""

    @abstractmethod
    def load(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        """In place of what the slot held. Steps launched earlier still see that."""


class LoraBank(ABC):
    """The slots of all of one model's linears."""

    @abstractmethod
    def add(self, inputs: int, widths: Sequence[int], *, gated: bool) -> LoraSlots:
        """For a linear whose outputs are parts of these widths: gate and up, if it is gated."""

    @abstractmethod
    def select(self, slots: Ints | None) -> None:
        """Each token's slot or `NO_SLOT`, for the operations that follow. None: no adapters."""


class ReferenceBank(LoraBank):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.tokens: dict[int, Tensor] = {}  # by slot

    def add(self, inputs: int, widths: Sequence[int], *, gated: bool) -> LoraSlots:
        return ReferenceSlots(self, widths)

    def select(self, slots: Ints | None) -> None:
        used = () if slots is None else np.unique(slots[slots != NO_SLOT]).tolist()
        self.tokens = {
            slot: torch.from_numpy(np.flatnonzero(slots == slot)).to(self.device) for slot in used
        }


class ReferenceSlots(LoraSlots):
    def __init__(self, bank: ReferenceBank, widths: Sequence[int]) -> None:
        self._bank = bank
        bounds = [0, *accumulate(widths)]
        self._columns = list(map(slice, bounds, bounds[1:]))
        self._loaded: dict[int, list[tuple[slice, LowRank]]] = {}

    def load(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        place = (self._bank.device, self._bank.dtype)
        self._loaded[slot] = [
            (columns, LowRank(part.a.to(*place), part.b.to(*place), part.scale))
            for columns, part in zip(self._columns, parts, strict=True)
            if part
        ]

    def add_to(self, y: Tensor, x: Tensor) -> None:
        for slot, tokens in self._bank.tokens.items():
            for columns, (a, b, scale) in self._loaded.get(slot, ()):
                y[tokens, columns] += (
                    F.linear(F.linear(x[tokens].float(), a.float()), b.float()) * scale
                )
