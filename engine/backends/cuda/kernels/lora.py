# mypy: disable-error-code="untyped-decorator"
"""An adapter's two products, for tiles of tokens that share a slot.

The inputs are cut into splits by their number alone, and the splits are added in order. The rank
is taken in blocks, up to the adapter's own. So a token's bits depend on neither the batch, the
slot, nor the room that a slot has.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.activation import apply_gate
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import aligned_rows
from headrace.engine.backends.layers import Activation

TILE = 16  # tokens
RANK_BLOCK = 16
_SPLIT = 1024  # inputs for one program: a decode has too few tiles to fill the device otherwise
_INPUTS, _OUTPUTS, _GATES = 128, 128, 1024  # taken at once


@dataclass(frozen=True)
class Factors:
    """One linear's, for S slots and P parts. Ranks are padded with zeros to whole blocks."""

    a: Tensor  # [S, P, R, K]
    b: Tensor  # [S, the outputs of all parts, R]
    ranks: Tensor  # int32 [S, P]; 0 for a part that the adapter leaves alone
    scales: Tensor  # float32 [S, P]
    bounds: Tensor  # int32 [P + 1]: each part's first output, and the end
    widest: int  # part


def add_low_rank(
    y: Tensor, x: Tensor, factors: Factors, table: Tensor, tiles: int, *, alternate: bool
) -> None:
    """y [T, N] += scale * B A x, in place. With `alternate`, two parts' columns take turns.

    `table` holds the number of tiles in use, of which there are at most `tiles`, and then each
    one's slot and its `TILE` tokens, padded with -1.
    """
    _, parts, rank, inputs = factors.a.shape
    outputs, splits = factors.b.shape[1], triton.cdiv(inputs, _SPLIT)
    if x.shape[1] != inputs or y.shape != (len(x), outputs) or not y.is_contiguous():
        raise ValueError(f"an adapter takes {inputs} inputs to {outputs} contiguous outputs")
    x = aligned_rows(x, factors.a.dtype)
    partial = torch.empty(len(x), splits, parts, rank, dtype=torch.float32, device=x.device)
    sizes = {"PARTS": parts, "RANK": rank, "TILE": TILE, "BLOCK": RANK_BLOCK}
    launch(
        _shrink_kernel,
        (tiles, splits, parts * rank // RANK_BLOCK),
        partial,
        x,
        x.stride(0),
        factors.a,
        factors.ranks,
        table,
        inputs,
        SPLIT=_SPLIT,
        K=_INPUTS,
        **sizes,
    )
    launch(
        _expand_kernel,
        (tiles, triton.cdiv(factors.widest, _OUTPUTS), parts),
        y,
        partial,
        factors.b,
        factors.ranks,
        factors.scales,
        factors.bounds,
        table,
        outputs,
        splits,
        N=_OUTPUTS,
        ALTERNATE=alternate,
        enable_fp_fusion=False,
        **sizes,
    )


def gate_pairs(pairs: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Float32 [T, 2N], gate and up in turn, to [T, N]: the matmul's own epilogue, bit for bit."""
    out = torch.empty(len(pairs), pairs.shape[1] // 2, dtype=dtype, device=pairs.device)
    launch(
        _gate_pairs_kernel,
        (len(out), triton.cdiv(out.shape[1], _GATES)),
        out,
        pairs,
        out.shape[1],
        ACTIVATION=activation,
        N=_GATES,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _shrink_kernel(
    partial: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    table: tl.tensor,
    inputs: tl.tensor,
    SPLIT: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0), tl.program_id(1)
    part, first_rank = tl.program_id(2) * BLOCK // RANK, tl.program_id(2) * BLOCK % RANK
    if tile >= tl.load(table):
        return
    record = table + 1 + tile * (1 + TILE)
    factor = tl.load(record).to(tl.int64) * PARTS + part
    if first_rank >= tl.load(ranks + factor):
        return
    tokens = tl.load(record + 1 + tl.arange(0, TILE)).to(tl.int64)[:, None]
    r = first_rank + tl.arange(0, BLOCK)
    a_rows = a + (factor * RANK + r[:, None]) * inputs

    total = tl.zeros([TILE, BLOCK], tl.float32)
    for start in range(split * SPLIT, tl.minimum((split + 1) * SPLIT, inputs), K):
        k = start + tl.arange(0, K)[None, :]
        rows = tl.load(x + tokens * stride + k, mask=(tokens >= 0) & (k < inputs), other=0.0)
        weights = tl.load(a_rows + k, mask=k < inputs, other=0.0)
        total = tl.dot(rows, tl.trans(weights), total, input_precision="ieee")
    at = ((tokens * tl.num_programs(1) + split) * PARTS + part) * RANK + r[None, :]
    tl.store(partial + at, total, mask=tokens >= 0)


@triton.jit
def _expand_kernel(
    y: tl.tensor,
    partial: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    table: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    N: tl.constexpr,
    ALTERNATE: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, part = tl.program_id(0), tl.program_id(2)
    if tile >= tl.load(table):
        return
    record = table + 1 + tile * (1 + TILE)
    slot = tl.load(record).to(tl.int64)
    rank, first = tl.load(ranks + slot * PARTS + part), tl.load(bounds + part)
    width = tl.load(bounds + part + 1) - first
    if (rank == 0) | (tl.program_id(1) * N >= width):
        return
    tokens = tl.load(record + 1 + tl.arange(0, TILE)).to(tl.int64)[:, None]
    n = tl.program_id(1) * N + tl.arange(0, N)
    b_rows = b + (slot * outputs + first + n[:, None]) * RANK

    total = tl.zeros([TILE, N], tl.float32)
    for first_rank in range(0, rank, BLOCK):
        r = first_rank + tl.arange(0, BLOCK)[None, :]
        shrunk = tl.zeros([TILE, BLOCK], tl.float32)
        for split in range(splits):
            at = ((tokens * splits + split) * PARTS + part) * RANK + r
            shrunk += tl.load(partial + at, mask=tokens >= 0, other=0.0)
        weights = tl.load(b_rows + r, mask=n[:, None] < width, other=0.0)
        total = tl.dot(shrunk.to(weights.dtype), tl.trans(weights), total, input_precision="ieee")

    columns = 2 * n + part if ALTERNATE else first + n
    target, inside = y + tokens * outputs + columns[None, :], (tokens >= 0) & (n[None, :] < width)
    before = tl.load(target, mask=inside, other=0.0).to(tl.float32)
    after = before + total * tl.load(scales + slot * PARTS + part)
    tl.store(target, after.to(y.dtype.element_ty), mask=inside)


@triton.jit
def _gate_pairs_kernel(
    out: tl.tensor, pairs: tl.tensor, width: tl.tensor, ACTIVATION: tl.constexpr, N: tl.constexpr
) -> None:
    n = tl.program_id(1) * N + tl.arange(0, N)
    at = tl.program_id(0).to(tl.int64) * width + n
    both = tl.load(
        pairs + 2 * at[:, None] + tl.arange(0, 2)[None, :], mask=n[:, None] < width, other=0.0
    )
    gate, up = tl.split(both)
    tl.store(out + at, apply_gate(gate, up, ACTIVATION).to(out.dtype.element_ty), mask=n < width)
