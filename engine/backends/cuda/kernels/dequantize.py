# mypy: disable-error-code="untyped-decorator"
"""A quantized weight as the kernels read it, and the device functions that widen it.

A block is widened in float32, exactly as `dequantize` does, and rounded to the activations' type
for the dot. Each output has one accumulator that takes the inputs in order, as in `matmul.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(128)  # rows are padded to a multiple of this, and no tile is deeper


class Planes(NamedTuple):
    """N rows of C columns, which is `blocks` times `BLOCK`. Padding is zeros in every plane.

    Fields run from a byte's lowest bits up. The kernels are compiled for what is in capitals.
    """

    codes: Tensor  # uint8 [N, C * BITS / 8], or floats [N, C] if there are no scales
    high: Tensor | None  # uint8 [N, C * HIGH / 8]
    zeros: Tensor | None  # uint8 [N, C / GROUP], in place of `ZERO`
    scales: Tensor | None  # [N, C / SPAN]
    levels: Tensor | None  # int8 [N, C / GROUP]
    mins: Tensor | None  # [N, C / MIN_SPAN]
    min_levels: Tensor | None
    order: Tensor | None  # int32 [1, C], or a row for each expert: a column's input, or -1
    blocks: int
    BITS: tl.constexpr
    HIGH: tl.constexpr
    FP8: tl.constexpr
    ZERO: tl.constexpr
    GROUP: tl.constexpr  # 0: a whole row, whose scale then waits for the sum
    STEP: tl.constexpr  # the largest power of two that divides the group and a block
    SPAN: tl.constexpr
    MIN_SPAN: tl.constexpr

    def map(self, change: Callable[[Tensor], Tensor]) -> "Planes":
        return Planes._make(change(own) if isinstance(own, Tensor) else own for own in self)

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for planes that one compiled kernel can read."""
        return tuple(
            own.dtype if isinstance(own, Tensor) else own for own in self._replace(blocks=0)
        )

    @property
    def kind(self) -> str:
        """As a tuned shape is named."""
        if self.scales is None:
            return str(self.codes.dtype).removeprefix("torch.")
        name = "e4m3" if self.FP8.value else f"int{self.BITS.value + self.HIGH.value}"
        return f"{name}/{self.GROUP.value or 'row'}"


@triton.jit
def packed_product(
    x: tl.tensor,  # a pointer to each of M rows, [M, 1]
    real: tl.tensor,  # [M, 1]
    inputs: tl.tensor,
    weight: tl.tuple,
    rows: tl.tensor,  # of the weight: int64 [N, 1], all within it
    expert: tl.tensor,  # whose order to take
    K: tl.constexpr,
) -> tl.tensor:
    """Float32 [M, N].

    The weights are always on the left. There they go from registers to the tensor cores, and all
    tiles use one kind of instruction: others take widened operands in another order.
    """
    total = tl.zeros([rows.shape[0], x.shape[0]], tl.float32)
    for start in range(0, weight.blocks * BLOCK, K):
        k = start + tl.arange(0, K)[None, :]
        if weight.order is not None:
            k = tl.load(weight.order + expert * weight.blocks * BLOCK + k)
            a = tl.load(x + k, mask=real & (k >= 0), other=0.0)
        else:
            a = tl.load(x + k, mask=real & (k < inputs), other=0.0)
        b = load_block(weight, rows, start, K).to(a.dtype)
        total = tl.dot(b, tl.trans(a), total, input_precision="ieee")
    return tl.trans(scale_rows(total, weight, rows))


@triton.jit
def load_block(weight: tl.tuple, rows: tl.tensor, start: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """[N, K] from column `start` on, without what `scale_rows` has yet to apply."""
    columns = weight.blocks * BLOCK
    if weight.scales is None:
        values = tl.load(weight.codes + rows * columns + start + tl.arange(0, K)[None, :])
    else:
        codes = _load_fields(weight.codes, rows, weight.blocks, start, K, weight.BITS)
        if weight.high is not None:
            codes |= _load_fields(weight.high, rows, weight.blocks, start, K, weight.HIGH) << 4
        if weight.FP8:  # by way of float16, so that the card needs no FP8
            wide = codes.to(tl.uint16)
            half = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.uint16)
            values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            values = codes.to(tl.float32)
        if weight.GROUP == 0:
            values -= (
                weight.ZERO if weight.zeros is None else tl.load(weight.zeros + rows).to(tl.float32)
            )
        else:
            values = _scale_groups(values, weight, rows, start)
    return values


@triton.jit
def scale_rows(values: tl.tensor, weight: tl.tuple, rows: tl.tensor) -> tl.tensor:
    if weight.scales is not None and weight.GROUP == 0:
        values *= tl.load(weight.scales + rows).to(tl.float32)
    return values


@triton.jit
def _load_fields(
    plane: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    first = rows * blocks * (BLOCK * WIDTH // 8) + start // K * (K * WIDTH // 8)
    fields = tl.load(plane + first + tl.arange(0, K * WIDTH // 8)[None, :])
    if WIDTH <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if WIDTH <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if WIDTH == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@triton.jit
def _scale_groups(
    values: tl.tensor, weight: tl.tuple, rows: tl.tensor, start: tl.tensor
) -> tl.tensor:
    N: tl.constexpr = values.shape[0]
    K: tl.constexpr = values.shape[1]
    STEP: tl.constexpr = min(weight.STEP, K)
    at, columns = start + tl.arange(0, K // STEP)[None, :] * STEP, weight.blocks * BLOCK
    steps = tl.reshape(values, [N, K // STEP, STEP])
    if weight.zeros is not None:
        steps -= _load_shared(weight.zeros, rows, at, columns, weight.GROUP)
    else:
        steps -= weight.ZERO
    scales = _load_shared(weight.scales, rows, at, columns, weight.SPAN)
    if weight.levels is not None:
        scales *= _load_shared(weight.levels, rows, at, columns, weight.GROUP)
    steps *= scales
    if weight.mins is not None:
        mins = _load_shared(weight.mins, rows, at, columns, weight.MIN_SPAN)
        if weight.min_levels is not None:
            mins *= _load_shared(weight.min_levels, rows, at, columns, weight.GROUP)
        steps -= mins
    return tl.reshape(steps, [N, K])


@triton.jit
def _load_shared(
    plane: tl.tensor, rows: tl.tensor, at: tl.tensor, columns: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """What the columns `at` [1, S] share with their neighbours: float32 [N, S, 1]."""
    return tl.load(plane + rows * tl.cdiv(columns, SPAN) + at // SPAN).to(tl.float32)[:, :, None]
