# mypy: disable-error-code="untyped-decorator"
"""Matmuls and lookups on quantized weights, which stay packed in the device's memory."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.activation import apply_gate
from headrace.engine.backends.cuda.kernels.dequantize import (
    BLOCK,
    Planes,
    load_block,
    packed_product,
    scale_rows,
)
from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.lora import gate_pairs
from headrace.engine.backends.cuda.kernels.matmul import first_of_tile
from headrace.engine.backends.cuda.kernels.rows import aligned_rows
from headrace.engine.backends.cuda.tiles import Tile
from headrace.engine.backends.layers import Activation, Linear

_TOKENS = 16  # that one program looks up


class PackedPart(NamedTuple):
    """Rows of one layout. Row n is the output `first` + n * `step`."""

    planes: Planes  # whose order is not theirs to apply: see `sources`
    first: int
    step: int
    # For act-order, each stored column's input, or K for padding. Gathering the activations
    # once lets the matmul read them in whole lines.
    sources: Tensor | None


@dataclass(eq=False)
class PackedLinear(Linear):
    """To apply its `activation`, the outputs and the bias must alternate gate and up."""

    name: str  # under which its tiles are saved
    layouts: int  # a hash of all else that its kernels are compiled for
    parts: tuple[PackedPart, ...]
    bias: Tensor | None
    activation: Activation | None

    @property
    def ungated(self) -> "PackedLinear":
        return replace(self, outputs=2 * self.outputs, activation=None) if self.activation else self


def packed_linear(x: Tensor, linear: PackedLinear, tile: Tile, dtype: torch.dtype) -> Tensor:
    """x [M, K] to [M, N] as `dtype`, with bias and gate applied."""
    if x.shape[1] != linear.inputs:
        raise ValueError(f"the weight takes {linear.inputs} inputs, not {x.shape[1]}")
    if BLOCK.value % tile.k:
        raise ValueError(f"the tile {tile} does not divide a block of {BLOCK.value}")
    out = torch.empty(len(x), linear.outputs, dtype=dtype, device=x.device)
    if not len(x):
        return out
    if linear.activation and len(linear.parts) > 1:  # gate and up are in different layouts
        pairs = packed_linear(x, linear.ungated, tile, torch.float32)
        return gate_pairs(pairs, linear.activation, dtype)
    for planes, first, step, sources in linear.parts:
        own = x if sources is None else F.pad(x, (0, 1)).index_select(1, sources)
        own = aligned_rows(own, x.dtype)
        launch(
            _packed_matmul_kernel,
            (triton.cdiv(len(x), tile.m) * triton.cdiv(len(planes.codes), tile.n),),
            out,
            own,
            planes,
            linear.bias,
            len(x),
            len(planes.codes),
            own.shape[1],
            own.stride(0),
            linear.outputs,
            first,
            step,
            M=tile.m,
            N=tile.n,
            K=tile.k,
            ACTIVATION=linear.activation,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,
        )
    return out


def packed_rows(table: PackedLinear, token_ids: Tensor) -> Tensor:
    """Float32 [T, K], from a table that is one part in its own order."""
    (part,) = table.parts
    out = torch.empty(len(token_ids), table.inputs, device=token_ids.device, dtype=torch.float32)
    launch(
        _packed_rows_kernel,
        (triton.cdiv(len(out), _TOKENS), part.planes.blocks),
        out,
        token_ids.to(torch.long, copy=True),  # a view would be compiled for at each alignment
        part.planes,
        len(out),
        table.inputs,
        TOKENS=_TOKENS,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _packed_matmul_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,  # rows of the weight
    inputs: tl.tensor,
    stride: tl.tensor,  # of `x`
    width: tl.tensor,  # of `out`
    first: tl.tensor,
    step: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    first_row, first_output = first_of_tile(rows, outputs, M, N)
    m, n = first_row + tl.arange(0, M)[:, None], first_output + tl.arange(0, N)
    own = tl.minimum(n, outputs - 1).to(tl.int64)[:, None]
    total = packed_product(x + m.to(tl.int64) * stride, m < rows, inputs, weight, own, 0, K)

    columns, inside = first + n * step, n < outputs
    if bias is not None:
        total += tl.load(bias + columns, mask=inside, other=0.0)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, [M, N // 2, 2]))
        total, columns = apply_gate(gate, up, ACTIVATION), first_output // 2 + tl.arange(0, N // 2)
        inside = columns < width
    at = m.to(tl.int64) * width + columns[None, :]
    tl.store(out + at, total.to(out.dtype.element_ty), mask=(m < rows) & inside[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _packed_rows_kernel(
    out: tl.tensor,
    token_ids: tl.tensor,
    table: tl.tuple,
    tokens: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    t, start = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1) * BLOCK
    rows = tl.load(token_ids + t, mask=t < tokens, other=0)
    values = scale_rows(load_block(table, rows, start, BLOCK), table, rows)
    k = start + tl.arange(0, BLOCK)[None, :]
    tl.store(out + t.to(tl.int64) * width + k, values, mask=(t < tokens) & (k < width))
