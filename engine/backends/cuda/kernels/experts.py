# mypy: disable-error-code="untyped-decorator"
"""A mixture of experts, with no count read back to the host, so that it can be in a graph.

A pair is one token and one of its choices, numbered token * chosen + rank. Each expert lists its
pairs in whatever order they arrive. That order reaches no result: a pair's row is summed alone
along K and stored under its own number, and a token's rows are added in order of rank.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import Activation, Experts
from headrace.engine.backends.cuda.kernels.activation import apply_gate
from headrace.engine.backends.cuda.kernels.launch import launch

_FEW_ROWS, _MANY_ROWS = 16, 64  # of a tile
_TILE_COLUMNS = 64
_SUM_COLUMNS = 1024


@dataclass(frozen=True, eq=False)
class StackedLinear:
    weight: Tensor  # [E, N, K], or [E, N, K / 32, 17] in MXFP4; gate above up if gated
    scales: Tensor | None  # [E, N], of FP8 weights
    bias: Tensor | None  # [E, N]
    activation: Activation | None


def mix(
    x: Tensor,
    logits: Tensor,
    gate_up: StackedLinear,
    down: StackedLinear,
    rule: Experts,
) -> Tensor:
    """x [T, H] and the router's float32 logits [T, E] to the weighted sum, float32 [T, H]."""
    (tokens, experts), chosen = logits.shape, rule.chosen
    counts = torch.zeros(experts, dtype=torch.int32, device=x.device)
    listed = counts.new_empty(experts, tokens)
    shares = logits.new_empty(tokens, chosen)
    launch(
        _route_kernel,
        (tokens,),
        logits.contiguous(),
        counts,
        listed,
        shares,
        tokens,
        EXPERTS=experts,
        PADDED=triton.next_power_of_2(experts),
        CHOSEN=chosen,
        RENORMALIZE=rule.renormalize,
        num_warps=1,
    )
    inner = _multiply(x.contiguous(), gate_up, counts, listed, chosen)
    outer = _multiply(inner, down, counts, listed, 1)
    width = outer.shape[1]
    out = logits.new_empty(tokens, width)
    launch(
        _weighted_sum_kernel,
        (tokens, triton.cdiv(width, _SUM_COLUMNS)),
        outer,
        shares,
        out,
        WIDTH=width,
        CHOSEN=chosen,
        COLUMNS=_SUM_COLUMNS,
    )
    return out


def _multiply(
    x: Tensor, linear: StackedLinear, counts: Tensor, listed: Tensor, uses: int
) -> Tensor:
    """Each row of `x` is the input of `uses` consecutive pairs. Returns a row for each pair."""
    (experts, tokens), pairs = listed.shape, len(x) * uses
    outputs, inputs = mxfp4.shape_of(linear.weight[0])
    if x.shape[1] != inputs:
        raise ValueError(f"the experts take {inputs} inputs, not {x.shape[1]}")
    outputs //= 2 if linear.activation else 1
    rows = _FEW_ROWS if pairs <= _FEW_ROWS * experts else _MANY_ROWS
    most_tiles = min(pairs, pairs // rows + experts)
    out = x.new_empty(pairs, outputs)
    launch(
        _experts_kernel,
        (most_tiles * triton.cdiv(outputs, _TILE_COLUMNS),),
        x,
        linear.weight,
        linear.scales,
        linear.bias,
        out,
        counts,
        listed,
        tokens,
        EXPERTS=experts,
        PADDED=triton.next_power_of_2(experts),
        INPUTS=inputs,
        OUTPUTS=outputs,
        USES=uses,
        ACTIVATION=linear.activation,
        MXFP4=mxfp4.is_packed(linear.weight),
        ROWS=rows,
        COLUMNS=_TILE_COLUMNS,
        DEPTH=64 if x.itemsize == 2 else 32,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _route_kernel(
    logits: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token, each = tl.program_id(0), tl.arange(0, PADDED)
    real = each < EXPERTS
    scores = tl.load(logits + token.to(tl.int64) * EXPERTS + each, mask=real, other=-float("inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    # Padding tokens may hold NaN, and must still choose distinct experts that exist.
    left = tl.where(real, tl.where(scores > -3e38, scores, -3e38), -float("inf"))
    ranks = tl.full([PADDED], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = each == tl.argmax(left, 0, tie_break_left=True)
        ranks = tl.where(best, rank, ranks)
        left = tl.where(best, -float("inf"), left)
    taken, pairs = ranks < CHOSEN, token * CHOSEN + ranks
    if RENORMALIZE:
        weights = tl.where(taken, weights, 0.0)
    tl.store(shares + pairs, weights / tl.sum(weights, 0), mask=taken)
    places = tl.atomic_add(counts + each, 1, mask=taken, sem="relaxed")
    tl.store(listed + each * tokens + places, pairs, mask=taken)


@triton.jit(do_not_specialize=["tokens"])
def _experts_kernel(
    x: tl.tensor,
    weight: tl.tensor,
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
    USES: tl.constexpr,
    ACTIVATION: tl.constexpr,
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
    pairs = tl.load(listed + expert * tokens + places, mask=real, other=0).to(tl.int64)
    n = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = n < OUTPUTS
    own = expert.to(tl.int64) * (OUTPUTS if ACTIVATION is None else 2 * OUTPUTS) + n

    total, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        wanted = real & (k[None, :] < INPUTS)
        a = tl.load(x + pairs // USES * INPUTS + k[None, :], mask=wanted, other=0.0)
        b = _load_weights(weight, own, k[:, None], inside, INPUTS, MXFP4)
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
        if ACTIVATION is not None:
            b = _load_weights(weight, own + OUTPUTS, k[:, None], inside, INPUTS, MXFP4)
            up = tl.dot(a, b.to(a.dtype), up, input_precision="ieee")
    total = _scale_and_shift(total, scales, bias, own, inside)
    if ACTIVATION is not None:
        up = _scale_and_shift(up, scales, bias, own + OUTPUTS, inside)
        total = apply_gate(total, up, ACTIVATION)
    tl.store(out + pairs * OUTPUTS + n, total.to(out.dtype.element_ty), mask=real & inside)


@triton.jit
def _scale_and_shift(
    sums: tl.tensor, scales: tl.tensor, bias: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if scales is not None:
        sums *= tl.load(scales + rows, mask=inside, other=0.0)
    if bias is not None:
        sums += tl.load(bias + rows, mask=inside, other=0.0)
    return sums


@triton.jit
def _load_weights(
    weight: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    inside: tl.tensor,
    INPUTS: tl.constexpr,
    MXFP4: tl.constexpr,
) -> tl.tensor:
    inside &= k < INPUTS
    if MXFP4:
        block = weight + (rows * (INPUTS // 32) + k // 32) * 17
        code = tl.load(block + k % 32 // 2, mask=inside, other=0).to(tl.int32) >> (k % 2 * 4)
        exponent = tl.load(block + 16, mask=inside, other=0).to(tl.int32)
        # As a normal float this is right from 1 up. The two subnormal codes give 0.5 and 0.75.
        normal = (((code & 7) << 22) + (126 << 23)).to(tl.float32, bitcast=True)
        scale = ((exponent << 23) | ((code & 8) << 28)).to(tl.float32, bitcast=True)
        values = tl.minimum(normal, 2 * normal - 1) * scale
    else:
        values = tl.load(weight + rows * INPUTS + k, mask=inside, other=0.0)
    return values


@triton.jit
def _weighted_sum_kernel(
    rows: tl.tensor,
    shares: tl.tensor,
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
        total += row.to(tl.float32) * tl.load(shares + pair)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)
