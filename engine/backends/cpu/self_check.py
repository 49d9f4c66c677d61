"""A few milliseconds of every kernel against the reference, before any request relies on them."""

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.codebooks import Codebook, Grid
from headrace.engine.backends.delta_check import run_delta_layer
from headrace.engine.backends.layers import (
    Attention,
    Convolution,
    Expert,
    LatentHeads,
    Norm,
    Rope,
    Router,
    SelectiveScan,
)
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.quantized import (
    Bits,
    Fp8Weight,
    GridCodes,
    IntegerWeight,
    Scales,
    concat,
)
from headrace.engine.backends.sampling import SampleRow, SamplingBatch
from headrace.engine.cache.specs import PagedKV, PagedLatent

_TOKENS, _WIDTH, _OUTPUTS = 19, 70, 102  # none a multiple of a vector, a panel or a tile
_TOLERANCE = 0.03  # of the largest value: bfloat16 rounds to 0.002, a wrong kernel is off by 1


def first_disagreement(backend: Backend, reference: Backend) -> str | None:
    """The name of an operation on which the two differ, if there is one."""
    results, expected = _results(backend), _results(reference)
    for name, result in results.items():
        if not (result - expected[name]).abs().max() <= _TOLERANCE * expected[name].abs().max():
            return name
    alone = torch.equal(results["a long linear"][-1:], results["its last row"])
    return None if alone else "the bits of a row alone"


def _results(ops: Backend) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    x, weight = random(_TOKENS, _WIDTH), random(_OUTPUTS, _WIDTH) / _WIDTH**0.5
    linear = ops.pack(weight, random(_OUTPUTS), lookup=True)
    norm, packed = Norm(random(_WIDTH), 1e-5, groups=2), ops.pack(weight[:_WIDTH])
    layer = ops.compile(lambda ops, x, _: ops.add(x, ops.linear(ops.norm(x, norm), packed)))
    batch = ops.stage(simple_batch([([0] * _TOKENS, 0, [0, 1])], block_size=16))
    row = SampleRow(uniform=0.5, temperature=0.8, top_k=50, top_p=0.9, top_logprobs=3)
    # Enough rows and inputs for several tiles of AMX, whose sums leave them and come back.
    long_x, long = x.repeat(2, 8), ops.pack(weight.repeat(1, 8))
    draws = ops.sample(random(1, 300), SamplingBatch.of([row]))
    return {
        "embed": ops.embed(linear, torch.tensor([0, _OUTPUTS - 1])),
        "linear": ops.linear(x, linear),
        "a long linear": ops.linear(long_x, long),
        "its last row": ops.linear(long_x[-1:], long),
        "gated_linear": ops.gated_linear(x[:1], ops.pack_gated(weight, weight.flip(0), "silu")),
        "grouped_linear": ops.grouped_linear(x, ops.pack_grouped(weight.chunk(2, dim=1))),
        "a residual layer": layer(x.clone(), batch),
        "activate": ops.activate(x, "sigmoid"),
        "scale_by_position": ops.scale_by_position(x, 0.5, 4, batch),
        "quantized linear": _quantized(ops, x, weight),
        "linear from a grid": _from_a_grid(ops, x[:, :64], weight[:, :64]),
        "mix_experts": _mix_experts(ops, x, weight),
        **_attend(ops, random(_TOKENS, 4 * 80), batch),
        **_recur(ops, x[:3], weight[:4]),
        "gated_delta": run_delta_layer(ops, 1, 2, 20, 70, [4, 1]),
        "sample": draws,
        "logprobs": draws[:, -3:],
    }


def _quantized(ops: Backend, x: Tensor, weight: Tensor) -> Tensor:
    """Each size of code, for one row and for many."""

    def scales(value: float) -> Scales:
        return Scales(torch.full((_OUTPUTS, 1), value, dtype=torch.float16), _WIDTH)

    def integers(bits: int) -> IntegerWeight:
        zero = 1 << bits - 1
        codes = (weight.tanh() * zero + zero).byte()
        low = Bits.of(codes, 8) if bits == 8 else Bits.of(codes & 15, 4)
        high = Bits.of(codes >> 4, bits - 4) if 4 < bits < 8 else None
        return IntegerWeight(_WIDTH, _WIDTH, low, scales(1 / zero), zero, high)

    floats = Fp8Weight((weight * 64).to(torch.float8_e4m3fn), scales(1 / 64))
    linears = ops.pack(concat([integers(bits) for bits in (4, 5, 6, 8)])), ops.pack(floats)
    return torch.cat([ops.linear(rows, own).flatten() for own in linears for rows in (x, x[:1])])


def _from_a_grid(ops: Backend, x: Tensor, weight: Tensor) -> Tensor:
    """It takes both of the lookups that each instruction set has its own form of."""
    noise = weight.contiguous().view(torch.uint8)[:, 1::4]  # [N, 64]
    grid = Grid(noise.flatten()[:2048].view(512, 4) & 7)
    codes = GridCodes(noise[:, :16], noise[:, 16:18], noise[:, 18:26], grid)
    scales, codebook = Scales(weight[:, :2].half(), 32), Codebook.signed(range(1, 16, 2))
    linear = ops.pack(IntegerWeight(64, 32, codes, scales, codebook=codebook))
    return torch.cat([ops.linear(rows, linear) for rows in (x, x[:1])])


def _mix_experts(ops: Backend, x: Tensor, weight: Tensor) -> Tensor:
    each = [Expert(part, part.flip(0), weight[:, : len(part)]) for part in weight.chunk(3)]
    # The bias settles the choice, so that no rounding can.
    router = Router(weight[:3] / 10, torch.tensor([1.0, -5, 0]), chosen=2, renormalize=True)
    routes = ops.route(x, ops.pack_router(router))
    return ops.mix_experts(x, routes, ops.pack_experts(each, "silu"))


def _attend(ops: Backend, x: Tensor, batch: StagedBatch) -> dict[str, Tensor]:
    layout = ops.plan_cache([PagedKV(1, 80), PagedLatent(70, 10)])
    cache = ops.allocate_cache(layout, blocks=2, block_size=16)
    frequencies = 0.7 ** torch.arange(40, dtype=torch.float64)
    attention = Attention(2, 1, 80, 80**-0.5, Rope(frequencies))
    heads = LatentHeads(2, 70, 10, 80**-0.5, Rope(frequencies[:5]))
    ops.store(x[:, 160:240], x[:, 240:], attention, cache.layer(0), batch)
    ops.store_latent(x[:, 160:230], x[:, 230:240], heads, cache.layer(1), batch)
    return {
        "attend": ops.attend(x[:, :160], attention, cache.layer(0), batch),
        "attend_latent": ops.attend_latent(x[:, :140], x[:, 140:160], heads, cache.layer(1), batch),
    }


def _recur(ops: Backend, x: Tensor, taps: Tensor) -> dict[str, Tensor]:
    host = simple_batch([([0] * len(x), 0, [0])], block_size=16)
    host.states, host.saves = np.zeros(1, np.int32), np.full(len(x), -1, np.int32)
    batch, convolution = ops.stage(host), Convolution(taps, taps[0], silu=True)
    scan = SelectiveScan(1, _WIDTH - 4, 1, 2, *torch.tensor([[0.5], [0.3], [0.7]]))
    return {
        "convolve": ops.convolve(x, convolution, torch.empty(1, convolution.state_size), batch),
        "selective_scan": ops.selective_scan(
            x, x[:, :1], scan, torch.empty(1, scan.state_size), batch
        ),
    }
