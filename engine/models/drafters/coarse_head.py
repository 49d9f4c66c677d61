"""The target's head as a drafter uses it: in four bits, where that saves time."""

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.quantized import Bits, IntegerWeight, Scales, Weight, concat
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.models.decoder import Decoder, stored_head

_SMALLEST = 1 << 24  # weights; reading fewer takes less time than the rest of a draft
_GROUP = 32
COARSE_BITS = 4 + 16 / _GROUP  # for each weight, with its share of a scale
_ROWS = 128  # rounded at a time, which then stay in the processor's cache


class CoarseHead:
    """Reading the head is most of a draft's time, and its rounding can only lose a few drafts."""

    def __init__(self, target: Decoder, checkpoint: Checkpoint) -> None:
        """`checkpoint` is the target's."""
        backend, self._target = target.backend, target
        self._linear = own = target.plan.head.linear
        self.cost: float = own.outputs * own.inputs
        if _pays(own.outputs, own.inputs, backend):
            weight = stored_head(target.plan, checkpoint)
            rounded, self.cost = coarsened(weight, backend)
            self._linear = own if rounded is weight else backend.pack_table(rounded)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.plan.head.logits(self._target.backend, hidden, self._linear)


def coarsened(head: Weight, backend: Backend) -> tuple[Weight, float]:
    """Returns a head in four bits, if that gains anything, and its size in 16-bit weights."""
    tokens, width = head.shape
    if not (isinstance(head, Tensor) and _pays(tokens, width, backend)):
        return head, tokens * width
    rounded = concat([in_four_bits(rows) for rows in head.split(_ROWS)])
    return rounded, tokens * width * COARSE_BITS / 16


def _pays(tokens: int, width: int, backend: Backend) -> bool:
    is_exact = backend.dtype.itemsize > 2 or backend.name == "reference"
    return not is_exact and tokens * width >= _SMALLEST and width % _GROUP == 0


def in_four_bits(weight: Tensor) -> IntegerWeight:
    """Rounds each group of a row to 16 even steps, which reach as far as its largest value."""
    groups = weight.to(torch.float32, copy=True).unflatten(1, (-1, _GROUP))
    scales = (groups.abs().amax(2) / 7.5).half().clamp_(min=torch.finfo(torch.float16).tiny)
    codes = groups.div_(scales.float()[..., None]).add_(8.5).clamp_(0, 15).byte()
    low, high = codes.chunk(2, dim=2)
    bits = Bits((low | high << 4).flatten(1), 4, _GROUP // 2)
    return IntegerWeight(weight.shape[1], _GROUP, bits, Scales(scales, _GROUP), zeros=8)
