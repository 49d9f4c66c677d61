"""FP8 (E4M3) times a scale for each tensor, row or block, which DeepSeek-V3 made common."""

import math

import torch

from headrace.engine.backends.quantized import Fp8Weight, Scales
from headrace.engine.checkpoints.quantization.base import (
    FLOATS,
    Config,
    Entry,
    Format,
    Grid,
    Tensors,
)

_SCALES = ("_scale_inv", "_scale")  # both multiply


class Fp8(Format):
    name = "fp8"

    def __init__(self, config: Config) -> None:
        config.choice(("fmt",), ("e4m3",), "e4m3")
        config.choice(("expert_dtype",), ("fp8",), "fp8")
        config.refuse("weight_scale_semantics")  # GPTQModel's, whose scales divide
        blocked = "weight_block_size" in config.values
        self._block = config.block("weight_block_size") if blocked else None

    def weight_of(self, tensor: str, tensors: Tensors) -> str | None:
        if tensors.headers[tensor].dtype == "F8_E4M3":
            return tensor
        weight, marker, _ = tensor.rpartition(".weight_scale")
        return f"{weight}.weight" if marker and tensor.endswith(_SCALES) else None

    def entry(self, weight: str, tensors: Tensors) -> Entry:
        scale = next((weight + s for s in _SCALES if weight + s in tensors), weight + _SCALES[0])
        if self._block:
            return fp8_entry(weight, scale, tensors, *self._block)
        return unblocked_fp8_entry(weight, scale, tensors)


def unblocked_fp8_entry(weight: str, scale: str, tensors: Tensors) -> Entry:
    """The scales' shape tells whether there is one for each matrix or for each row."""
    experts = math.prod(tensors.headers[weight].shape[:-2]) if weight in tensors else 1
    by_row = scale in tensors and math.prod(tensors.headers[scale].shape) > experts
    return fp8_entry(weight, scale, tensors, 1 if by_row else None, None)


def fp8_entry(
    weight: str, scale: str, tensors: Tensors, rows: int | None, group: int | None
) -> Entry:
    """Blocks of `rows` and `group` share a scale; None stands for all."""
    shape = tensors.shape(weight, "F8_E4M3", ranks=(2, 3))
    *experts, outputs, inputs = shape
    grid, count = Grid.of(outputs, inputs, rows, group), math.prod(experts)
    shapes = [(*experts, *own) for own in grid.stored_shapes]
    tensors.check(scale, shapes, *FLOATS, "F8_E8M0", "U8")

    def read(transposed: bool = False) -> Fp8Weight:
        values, own = tensors.read(weight), grid
        blocks = tensors.scales(scale).reshape(count, *grid.blocks)
        if transposed:
            values, blocks, own = values.mT, blocks.mT, Grid.of(inputs, outputs, group, rows)
        scales = torch.cat([own.by_row(each) for each in blocks])
        return Fp8Weight(values.reshape(-1, own.shape[1]), Scales(scales, own.group))

    return Entry(shape, count * grid.nbytes(8), read, lambda: read(transposed=True))
