# mypy: disable-error-code="untyped-decorator"
"""Works out each query head's bias for every distance, which attention then only looks up."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.rows import strided
from headrace.engine.backends.layers import Attention, RelativeBias

_HEADS, _DISTANCES = 8, 256  # for one program


class RelativeScores(NamedTuple):
    """What relative attention adds to each query's softmax. Both are contiguous."""

    bias: Tensor  # [T, heads, extent], divided by attention's scale
    sinks: Tensor  # float32 [T, heads]


def relative_scores(
    mixes: Tensor, sinks: Tensor, bias: RelativeBias, attention: Attention, dtype: torch.dtype
) -> RelativeScores:
    rows, heads, (count, extent) = len(mixes), attention.heads, bias.profiles.shape
    if mixes.shape[1] != heads * count or sinks.shape != (rows, heads):
        raise ValueError(f"the mixes or the sinks do not fit {heads} heads and {count} profiles")
    table = mixes.new_empty(rows, heads, extent, dtype=dtype)
    launch(
        _bias_kernel,
        (rows, triton.cdiv(heads, _HEADS), triton.cdiv(extent, _DISTANCES)),
        table,
        *strided(mixes),
        bias.profiles.contiguous(),
        1 / attention.scale,
        ALL_HEADS=heads,
        PROFILES=count,
        EXTENT=extent,
        HEADS=_HEADS,
        DISTANCES=_DISTANCES,
    )
    return RelativeScores(table, sinks.new_empty(rows, heads, dtype=torch.float32).copy_(sinks))


@triton.jit
def _bias_kernel(
    out: tl.tensor,
    mixes: tl.tensor,
    stride: tl.tensor,
    profiles: tl.tensor,
    factor: tl.tensor,
    ALL_HEADS: tl.constexpr,
    PROFILES: tl.constexpr,
    EXTENT: tl.constexpr,
    HEADS: tl.constexpr,
    DISTANCES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    distances = (tl.program_id(2) * DISTANCES + tl.arange(0, DISTANCES))[None, :]
    real, near = heads < ALL_HEADS, distances < EXTENT
    total = tl.zeros([HEADS, DISTANCES], tl.float32)
    for profile in tl.static_range(PROFILES):
        mix = tl.load(mixes + row * stride + heads * PROFILES + profile, mask=real, other=0.0)
        own = tl.load(profiles + profile * EXTENT + distances, mask=near, other=0.0)
        total += mix.to(tl.float32) * own
    at = (row * ALL_HEADS + heads) * EXTENT + distances
    tl.store(out + at, (total * factor).to(out.dtype.element_ty), mask=real & near)
