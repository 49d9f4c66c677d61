# mypy: disable-error-code="untyped-decorator"
"""A causal convolution of each channel, whose state is its latest inputs. See recurrent.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.engine.backends.cuda.kernels.launch import launch
from headrace.engine.backends.cuda.kernels.recurrent import check_fit, load_sequence
from headrace.engine.backends.cuda.kernels.rows import strided
from headrace.engine.backends.cuda.staging import StateTables
from headrace.engine.backends.layers import Convolution

_CHANNELS = 256  # for one program


def convolve(
    x: Tensor,
    dynamic: Tensor | None,  # each token's own taps, as `convolve_dynamic` takes them
    convolution: Convolution,
    states: Tensor,
    tables: StateTables,
    dtype: torch.dtype,
) -> Tensor:
    taps, channels = convolution.weight.shape
    check_fit(x, channels, states, convolution.state_size)
    heads, rest = (1, 0) if dynamic is None else divmod(dynamic.shape[1], taps)
    if rest or channels % heads or (dynamic is not None and len(dynamic) != len(x)):
        raise ValueError("the dynamic taps do not fit the convolution")
    out = x.new_empty(x.shape, dtype=torch.float32 if convolution.float32 else dtype)
    launch(
        _convolve_kernel,
        (triton.cdiv(channels, _CHANNELS), len(tables.sequences)),
        out,
        *strided(x),
        *((None, 0) if dynamic is None else strided(dynamic)),
        states,
        states.stride(0),
        *tables,
        convolution.weight.contiguous(),
        convolution.bias,
        TAPS=taps,
        CHANNELS=channels,
        HEAD=channels // heads,
        SILU=convolution.silu,
        BLOCK=_CHANNELS,
        num_warps=2,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _convolve_kernel(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    dynamic: tl.tensor,
    dynamic_stride: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    sequences: tl.tensor,
    saves: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,  # channels that share their dynamic taps
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, end, slot, resumes = load_sequence(sequences, tl.program_id(1))
    if first == end:
        return
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    own = states + slot.to(tl.int64) * slot_stride + channels
    history = _load_taps(own, channels < CHANNELS * resumes, TAPS - 1, CHANNELS)
    weights = _load_taps(weight + channels, inside, TAPS, CHANNELS)
    if bias is not None:
        shift = tl.load(bias + channels, mask=inside, other=0.0)
    for token in tl.range(first, end, num_stages=4):
        row = tl.cast(token, tl.int64)
        newest = tl.load(x + row * stride + channels, mask=inside, other=0.0).to(tl.float32)
        if dynamic is None:
            y, history = _advance(history, newest, weights, TAPS)
        else:
            own_taps = dynamic + row * dynamic_stride + channels // HEAD * TAPS
            y, history = _advance(history, newest, _add_taps(weights, own_taps, inside, TAPS), TAPS)
        if bias is not None:
            y += shift
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(out + row * CHANNELS + channels, y.to(out.dtype.element_ty), mask=inside)
        save = tl.load(saves + token)
        if save >= 0:
            copy = states + save.to(tl.int64) * slot_stride + channels
            _store_taps(copy, history, inside, TAPS - 1, CHANNELS)
    _store_taps(own, history, inside, TAPS - 1, CHANNELS)


@triton.jit
def _advance(
    history: tl.tuple, newest: tl.tensor, weights: tl.tuple, TAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """One token's result, and the history after it."""
    y = history[0] * weights[0]
    kept: tl.tuple = ()
    for tap in tl.static_range(1, TAPS - 1):
        y = tl.fma(history[tap], weights[tap], y)
        kept += (history[tap],)
    kept += (newest,)
    return tl.fma(newest, weights[TAPS - 1], y), kept


@triton.jit
def _add_taps(weights: tl.tuple, own: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """`own` points at a token's taps, the newest first."""
    sums: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        added = tl.load(own + (TAPS - 1 - tap), mask=mask, other=0.0).to(tl.float32)
        sums += (weights[tap] + added,)
    return sums


@triton.jit
def _load_taps(
    at: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    taps: tl.tuple = ()
    for tap in tl.static_range(COUNT):
        taps += (tl.load(at + tap * STRIDE, mask=mask, other=0.0),)
    return taps


@triton.jit
def _store_taps(
    at: tl.tensor, taps: tl.tuple, mask: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    for tap in tl.static_range(COUNT):
        tl.store(at + tap * STRIDE, taps[tap], mask=mask)
