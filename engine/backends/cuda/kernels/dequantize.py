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
    levels: Tensor | None  # int8 [N, C / GROUP], or the bytes of FP8 or of pairs of nibbles
    mins: Tensor | None  # [N, C / MIN_SPAN]
    min_levels: Tensor | None
    order: Tensor | None  # int32 [1, C], or a row for each expert: a column's input, or -1
    codebook: Tensor | None  # float32 [16]
    # With a grid, `codes`, `high` and `signs` are as in `GridCodes`.
    grid: Tensor | None  # int32 [entries], each with a nibble for each of its inputs
    signs: Tensor | None
    blocks: int
    BITS: tl.constexpr
    HIGH: tl.constexpr
    FP8: tl.constexpr
    ZERO: tl.constexpr
    GROUP: tl.constexpr  # 0: a whole row, whose scale then waits for the sum
    STEP: tl.constexpr  # the largest power of two that divides the group and a block
    SPAN: tl.constexpr
    MIN_SPAN: tl.constexpr
    ENTRY: tl.constexpr  # the inputs in an entry of the grid
    LEVEL_BITS: tl.constexpr
    FP8_LEVELS: tl.constexpr
    LEVEL_OFFSET: tl.constexpr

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
        if self.codebook is not None:
            name = "codebook" if self.grid is None else f"grid{self.ENTRY.value}"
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
        if weight.grid is not None:
            codes = _load_from_grid(weight, rows, start, K)
        else:
            codes = _load_fields(weight.codes, rows, weight.blocks, start, K, weight.BITS)
            if weight.high is not None:
                high = _load_fields(weight.high, rows, weight.blocks, start, K, weight.HIGH)
                codes |= high << weight.BITS
        if weight.FP8:
            values = _decode_fp8(codes)
        elif weight.codebook is not None:
            values = tl.load(weight.codebook + codes.to(tl.int32))
        else:
            values = _as_float(codes)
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
def _load_from_grid(
    weight: tl.tuple, rows: tl.tensor, start: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """The 4-bit codes that a grid's entries and the signs make: int32 [N, K]."""
    ENTRY: tl.constexpr = weight.ENTRY
    entries = weight.blocks * (BLOCK // ENTRY)
    at = start // ENTRY + tl.arange(0, K // ENTRY)[None, :]
    indices = tl.load(weight.codes + rows * entries + at).to(tl.int32)
    if weight.high is not None:
        SHARING: tl.constexpr = 8 // weight.HIGH  # entries whose high bits are in one byte
        high = tl.load(weight.high + rows * (entries // SHARING) + at // SHARING).to(tl.int32)
        indices |= (high >> at % SHARING * weight.HIGH & 2**weight.HIGH - 1) << 8
    nibbles = tl.load(weight.grid + indices)[:, :, None] >> 4 * tl.arange(0, ENTRY)[None, None, :]
    signs = _load_fields(weight.signs, rows, weight.blocks, start, K, 1).to(tl.int32)
    return tl.reshape(nibbles & 7, [rows.shape[0], K]) | signs << 3


@triton.jit
def _as_float(codes: tl.tensor) -> tl.tensor:
    """Through the mantissa of 2^23. A card converts integers too slowly for its own bandwidth."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _decode_fp8(codes: tl.tensor) -> tl.tensor:
    """By way of float16, so that the card needs no FP8."""
    wide = codes.to(tl.uint16)
    half = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256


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
        scales *= _load_levels(weight.levels, weight, rows, at)
    steps *= scales
    if weight.mins is not None:
        mins = _load_shared(weight.mins, rows, at, columns, weight.MIN_SPAN)
        if weight.min_levels is not None:
            mins *= _load_levels(weight.min_levels, weight, rows, at)
        steps -= mins
    return tl.reshape(steps, [N, K])


@triton.jit
def _load_levels(plane: tl.tensor, weight: tl.tuple, rows: tl.tensor, at: tl.tensor) -> tl.tensor:
    """As `_load_shared`, for a level of each group."""
    SPAN: tl.constexpr = weight.GROUP * 8 // weight.LEVEL_BITS  # of a byte
    stored = tl.load(plane + rows * tl.cdiv(weight.blocks * BLOCK, SPAN) + at // SPAN)
    if weight.LEVEL_BITS == 4:
        nibbles = stored.to(tl.int32) >> at // weight.GROUP % 2 * 4 & 15
        levels = nibbles.to(tl.float32) + weight.LEVEL_OFFSET
    elif weight.FP8_LEVELS:
        levels = _decode_fp8(stored)
    else:
        levels = stored.to(tl.float32)
    return levels[:, :, None]


@triton.jit
def _load_shared(
    plane: tl.tensor, rows: tl.tensor, at: tl.tensor, columns: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """What the columns `at` [1, S] share with their neighbours: float32 [N, S, 1]."""
    shared = tl.load(plane + rows * tl.cdiv(columns, SPAN) + at // SPAN)
    return (_as_float(shared) if shared.dtype == tl.uint8 else shared.to(tl.float32))[:, :, None]
