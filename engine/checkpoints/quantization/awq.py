"""AWQ, in AutoAWQ's GEMM packing: (code - zero) * scale, with eight outputs to a word."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.quantized import Bits, IntegerWeight, Scales
from headrace.engine.checkpoints.quantization.base import (
    FLOATS,
    Config,
    Entry,
    Format,
    Grid,
    Tensors,
)
from headrace.engine.checkpoints.quantization.words import codes_of

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's outputs lies


class Awq(Format):
    name = "awq"

    def __init__(self, config: Config) -> None:
        config.choice(("version", "format", "checkpoint_format"), ("gemm",), "gemm")
        config.choice(("bits", "w_bit"), (4,), 4)
        if config.values.get("backend") == "llm-awq":
            raise config.lacking("llm-awq's packing")
        config.refuse("rotation")
        self._group = config.group_size("group_size", "q_group_size", default=128)

    def weight_of(self, tensor: str, tensors: Tensors) -> str | None:
        return tensor.removesuffix("qweight") + "weight" if tensor.endswith(".qweight") else None

    def entry(self, weight: str, tensors: Tensors) -> Entry:
        at = weight.removesuffix(".weight")
        inputs, words = tensors.shape(f"{at}.qweight", "I32")
        grid = Grid.of(8 * words, inputs, 1, self._group)
        tensors.check(f"{at}.scales", [(grid.groups, 8 * words)], *FLOATS)
        tensors.check(f"{at}.qzeros", [(grid.groups, words)], "I32")

        def read() -> IntegerWeight:
            codes = _transposed(tensors.read(f"{at}.qweight"))
            scales = Scales(tensors.scales(f"{at}.scales").T.contiguous(), grid.group)
            zeros = _transposed(tensors.read(f"{at}.qzeros")).unpack()[:, : grid.groups]
            return IntegerWeight(inputs, grid.group, codes, scales, zeros)

        return Entry(grid.shape, grid.nbytes(4), read)


def _transposed(words: Tensor) -> Bits:
    """int32 [R, N / 8] to N rows of R nibbles.

    Eight words are a square of nibbles, which three swaps transpose: of its halves, its quarters
    and its eighths. That is several times faster than unpacking.
    """
    squares = F.pad(words, (0, 0, 0, -len(words) % 8)).unflatten(0, (-1, 8))  # a copy
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.unflatten(1, (-1, 2, size)).unbind(2)
        difference = (upper >> 4 * size).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference.bitwise_left_shift_(4 * size)
    rows = torch.stack([squares[:, nibble] for nibble in _NIBBLES], dim=2).flatten(1).T
    return codes_of(rows, 4, len(words))
