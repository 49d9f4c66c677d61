"""AWQ, in AutoAWQ's GEMM packing: (code - zero) * scale, with eight outputs to a word."""

import torch
from torch import Tensor

from headrace.engine.backends.quantized import Bits, IntegerWeight, Scales
from headrace.engine.models.quantization.base import FLOATS, Config, Entry, Format, Grid, Tensors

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
            codes = Bits.of(_unpack(tensors.read(f"{at}.qweight")), 4)
            scales = Scales(tensors.scales(f"{at}.scales").T.contiguous(), grid.group)
            zeros = _unpack(tensors.read(f"{at}.qzeros"))
            return IntegerWeight(inputs, grid.group, codes, scales, zeros)

        return Entry(grid.shape, grid.nbytes(4), read)


def _unpack(words: Tensor) -> Tensor:
    """int32 [R, N / 8] to uint8 [N, R]."""
    words = words.T.contiguous()  # now, while there is an eighth as much to move
    outputs = [(words >> 4 * nibble).to(torch.uint8) & 15 for nibble in _NIBBLES]
    return torch.stack(outputs, dim=1).flatten(0, 1)
