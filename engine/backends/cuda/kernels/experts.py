# mypy: disable-error-code="untyped-decorator"
"""A mixture of experts, with no count read back to the host, so that it can be in a graph.

The order in which routing.py lists an expert's pairs reaches no result: a pair's row is summed
alone along K and stored under its own number, and a token's rows are added in order of rank.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.cuda.kernels.activation import apply_gate
from headrace.engine.backends.cuda.kernels.dequantize import BLOCK, Planes, packed_product
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.routing import Listing
from headrace.engine.backends.cuda.kernels.rows import aligned_rows
from headrace.engine.backends.cuda.tiles import Tile
from headrace.engine.backends.layers import Activation

_SUM_COLUMNS = 1024


@dataclass(frozen=True, eq=False)
class StackedLinear:
    inputs: int
    outputs: int  # of the gate, if gated
    # [E, N, K], or MXFP4's codes [E, N, K / 2], with gate above up if gated. If quantized, the
    # planes of every expert's rows, and then those of up's.
    weight: Tensor | tuple[Planes, ...]
    scales: Tensor | None  # [E, N] of FP8 weights, or MXFP4's exponents [E, N, K / 32]
    bias: Tensor | None  # [E, N]
    activation: Activation | None = None
    gated: bool = False


def mix(
    x: Tensor,
    routes: Tensor,
    listing: Listing,
    gate_up: StackedLinear,
    down: StackedLinear,
    tile: Tile,
) -> Tensor:
    """x [T, H] to the weighted sum of each token's experts, float32 [T, H]."""
    tokens, chosen = len(routes), routes.shape[1] // 2
    if len(x) != tokens:
        raise ValueError(f"there are routes for {tokens} tokens, not {len(x)}")
    inner = _multiply(aligned_rows(x, x.dtype), gate_up, listing, chosen, tile)
    outer = _multiply(inner, down, listing, 1, tile)
    width = outer.shape[1]
    out = outer.new_empty(tokens, width, dtype=torch.float32)
    launch(
        _weighted_sum_kernel,
        (tokens, triton.cdiv(width, _SUM_COLUMNS)),
        outer,
        routes.contiguous(),
        out,
        WIDTH=width,
        CHOSEN=chosen,
        COLUMNS=_SUM_COLUMNS,
    )
    return out


def _multiply(x: Tensor, linear: StackedLinear, listing: Listing, uses: int, tile: Tile) -> Tensor:
    """Each row of `x` is the input of `uses` consecutive pairs. Returns a row for each pair."""
    (experts, tokens), pairs = listing.pairs.shape, len(x) * uses
    outputs, inputs, weight = linear.outputs, linear.inputs, linear.weight
    if x.shape[1] != inputs:
        raise ValueError(f"the experts take {inputs} inputs, not {x.shape[1]}")
    if isinstance(weight, tuple) and BLOCK.value % tile.k:
        raise ValueError(f"the tile {tile} does not divide a block of {BLOCK.value}")
    most_tiles = min(pairs, pairs // tile.m + experts)
    out = x.new_empty(pairs, outputs)
    launch(
        _experts_kernel,
        (most_tiles * triton.cdiv(outputs, tile.n),),
        x,
        x.stride(0),
        uses,
        weight,
        linear.scales,
        linear.bias,
        out,
        *listing,
        tokens,
        EXPERTS=experts,
        PADDED=triton.next_power_of_2(experts),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ACTIVATION=linear.activation,
        GATED=linear.gated,
        PACKED=isinstance(weight, tuple),
        MXFP4=isinstance(weight, Tensor) and mxfp4.is_packed(weight),
        ROWS=tile.m,
        COLUMNS=tile.n,
        DEPTH=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # what the compiler would fuse may differ from tile to tile
    )
    return out


@triton.jit(do_not_specialize=["uses", "tokens"])
def _experts_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    uses: tl.tensor,
    weight: tl.tuple,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PACKED: tl.constexpr,
    MXFP4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(OUTPUTS, COLUMNS)
    tile, each = tl.program_id(0) // across, tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(counts + each, mask=each < EXPERTS, other=0), ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= EXPERTS:  # the grid is an upper bound
        return
    places = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]
    real = places < tl.load(counts + expert)
    pairs = tl.load(listed + expert * tokens + places, mask=real, other=0)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    first = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS)
    sources = x + (pairs // uses).to(tl.int64) * stride
    clamped = tl.minimum(columns, OUTPUTS - 1)[:, None]
    if PACKED:
        rows = expert.to(tl.int64) * OUTPUTS + clamped
        total = packed_product(sources, real, INPUTS, weight[0], rows, expert, DEPTH)
        if GATED:
            up = packed_product(sources, real, INPUTS, weight[1], rows, expert, DEPTH)
    else:  # with the weights on the left, for the reason that `packed_product` gives
        rows = first + clamped
        total, up = tl.zeros([COLUMNS, ROWS], tl.float32), tl.zeros([COLUMNS, ROWS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            k = start + tl.arange(0, DEPTH)[None, :]
            a = tl.trans(tl.load(sources + k, mask=real & (k < INPUTS), other=0.0))
            b = _load_weights(weight, scales, rows, start, INPUTS, DEPTH, MXFP4)
            total = tl.dot(b.to(a.dtype), a, total, input_precision="ieee")
            if GATED:
                b = _load_weights(weight, scales, rows + OUTPUTS, start, INPUTS, DEPTH, MXFP4)
                up = tl.dot(b.to(a.dtype), a, up, input_precision="ieee")
        total, up = tl.trans(total), tl.trans(up)

    n = columns[None, :]
    inside, own = n < OUTPUTS, first + n
    total = _scale_and_shift(total, scales, bias, own, inside, MXFP4)
    if GATED:
        up = _scale_and_shift(up, scales, bias, own + OUTPUTS, inside, MXFP4)
        total = apply_gate(total, up, ACTIVATION)
    elif ACTIVATION is not None:
        total = apply_gate(total, 1.0, ACTIVATION)
    at = pairs.to(tl.int64) * OUTPUTS + n
    tl.store(out + at, total.to(out.dtype.element_ty), mask=real & inside)


@triton.jit
def _scale_and_shift(
    sums: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    MXFP4: tl.constexpr,
) -> tl.tensor:
    if scales is not None and not MXFP4:
        sums *= tl.load(scales + rows, mask=inside, other=0.0)
    if bias is not None:
        sums += tl.load(bias + rows, mask=inside, other=0.0)
    return sums


@triton.jit
def _load_weights(
    weight: tl.tensor,
    exponents: tl.tensor,
    rows: tl.tensor,  # [N, 1]
    start: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    MXFP4: tl.constexpr,
) -> tl.tensor:
    if MXFP4:
        blocks = start // 32 + tl.arange(0, DEPTH // 32)[None, :, None]
        at, inside = rows[:, :, None] * (INPUTS // 32) + blocks, blocks < INPUTS // 32
        pairs = tl.load(weight + at * 16 + tl.arange(0, 16)[None, None, :], mask=inside, other=0)
        code = tl.interleave(pairs & 15, pairs >> 4).to(tl.int32)
        exponent = tl.load(exponents + at, mask=inside, other=0).to(tl.int32)
        # As a normal float this is right from 1 up. The two subnormal codes give 0.5 and 0.75.
        normal = (((code & 7) << 22) + (126 << 23)).to(tl.float32, bitcast=True)
        scale = ((exponent << 23) | ((code & 8) << 28)).to(tl.float32, bitcast=True)
        values = tl.reshape(tl.minimum(normal, 2 * normal - 1) * scale, [rows.shape[0], DEPTH])
    else:
        k = start + tl.arange(0, DEPTH)[None, :]
        values = tl.load(weight + rows * INPUTS + k, mask=k < INPUTS, other=0.0)
    return values


@triton.jit
def _weighted_sum_kernel(
    rows: tl.tensor,
    routes: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in range(CHOSEN):
        pair = token * CHOSEN + rank
        row = tl.load(rows + pair * WIDTH + columns, mask=columns < WIDTH, other=0.0)
        total += row.to(tl.float32) * tl.load(routes + (2 * token + 1) * CHOSEN + rank)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)
