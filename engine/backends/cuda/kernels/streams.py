# mypy: disable-error-code="untyped-decorator"
"""Reading and writing a residual of several streams, which lie side by side in each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import strided
from headrace.engine.backends.layers import DepthQueries

_COLUMNS = 512  # for one program


def mix_streams(x: Tensor, gates: Tensor, streams: int, dtype: torch.dtype) -> Tensor:
    width, rest = divmod(x.shape[1], streams)
    if rest or gates.shape != x.shape:
        raise ValueError("the gates do not fit the streams")
    out, grid = x.new_empty(len(x), width, dtype=dtype), (len(x), triton.cdiv(width, _COLUMNS))
    launch(_mix_streams_kernel, grid, out, *strided(x, gates), streams, width, _COLUMNS)
    return out


def add_to_streams(x: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
    streams, width = gates.shape[1], branch.shape[1]
    if x.shape[1] != streams * width or not len(x) == len(branch) == len(gates):
        raise ValueError("the branch does not fit the streams")
    out, grid = x.new_empty(x.shape, dtype=torch.float32), (len(x), triton.cdiv(width, _COLUMNS))
    launch(_add_to_streams_kernel, grid, out, *strided(x, branch, gates), streams, width, _COLUMNS)
    return out


def mix_depths(earlier: Tensor, x: Tensor, queries: DepthQueries) -> Tensor:
    count, width = queries.weight.shape
    depths, rest = divmod(earlier.shape[1], width)
    if rest or x.shape != (len(earlier), width):
        raise ValueError("the earlier states or the queries do not fit the latest state")
    out = x.new_empty(len(x), count * width, dtype=torch.float32)
    inputs = (*strided(earlier, x), queries.weight.contiguous(), queries.eps)
    sizes = (depths, count, width, triton.next_power_of_2(width))
    launch(_mix_depths_kernel, (len(x), count), out, *inputs, *sizes, num_warps=8)
    return out


def gate_by_match(value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
    width = value.shape[1]
    streams, rest = divmod(keys.shape[1], width)
    if rest or queries.shape != keys.shape or len(value) != len(keys):
        raise ValueError("the value does not fit the streams")
    out, padded = keys.new_empty(keys.shape, dtype=torch.float32), triton.next_power_of_2(width)
    inputs = strided(value, keys, queries)
    launch(_match_kernel, (len(keys), streams), out, *inputs, streams, width, padded)
    return out


@triton.jit
def _mix_streams_kernel(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        at = stream * WIDTH + columns
        gate = tl.load(gates + row * gate_stride + at, mask=inside, other=0.0).to(tl.float32)
        own = tl.load(x + row * x_stride + at, mask=inside, other=0.0).to(tl.float32)
        total += tl.sigmoid(gate) * own
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _add_to_streams_kernel(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    branch: tl.tensor,
    branch_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    added = tl.load(branch + row * branch_stride + columns, mask=inside, other=0.0).to(tl.float32)
    for stream in tl.static_range(STREAMS):
        at = stream * WIDTH + columns
        gate = 2 * tl.sigmoid(tl.load(gates + row * gate_stride + stream).to(tl.float32))
        own = tl.load(x + row * x_stride + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(out + row * (STREAMS * WIDTH) + at, own + gate * added, mask=inside)


@triton.jit
def _mix_depths_kernel(
    out: tl.tensor,
    earlier: tl.tensor,
    earlier_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    queries: tl.tensor,
    eps: tl.tensor,
    DEPTHS: tl.constexpr,  # of the earlier states
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A running softmax, which starts from the latest state."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    at, inside = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    query = tl.load(queries + at, mask=inside, other=0.0) * WIDTH**-0.5
    mix = _load_normed(x + row * x_stride + columns, inside, eps, WIDTH)
    peak, total = tl.sum(query * mix, 0), 1.0
    for depth in tl.static_range(DEPTHS):
        own = earlier + row * earlier_stride + depth * WIDTH + columns
        state = _load_normed(own, inside, eps, WIDTH)
        score = tl.sum(query * state, 0)
        higher = tl.maximum(peak, score)
        fade, weight = tl.exp(peak - higher), tl.exp(score - higher)
        peak, total, mix = higher, total * fade + weight, mix * fade + state * weight
    tl.store(out + row * (QUERIES * WIDTH) + at, mix / total, mask=inside)


@triton.jit
def _load_normed(at: tl.tensor, mask: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    x = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)


@triton.jit
def _match_kernel(
    out: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    at, inside = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    k = tl.load(keys + row * key_stride + at, mask=inside, other=0.0).to(tl.float32)
    q = tl.load(queries + row * query_stride + at, mask=inside, other=0.0).to(tl.float32)
    match = tl.sum(k * q, 0) * WIDTH**-0.5
    sign = (match > 0).to(tl.float32) - (match < 0).to(tl.float32)
    gate = tl.sigmoid(sign * tl.sqrt(tl.maximum(tl.abs(match), 1e-6)))
    v = tl.load(value + row * value_stride + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * (STREAMS * WIDTH) + at, gate * v, mask=inside)
