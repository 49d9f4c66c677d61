"""A few milliseconds of every kernel against the reference, before any request relies on them."""

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend, CacheShape
from headrace.engine.backends.batch import simple_batch
from headrace.engine.backends.delta_check import run_delta_layer
from headrace.engine.backends.layers import Attention, Expert, Norm, Rope, Router
from headrace.engine.backends.quantized import Bits, Fp8Weight, IntegerWeight, Scales, concat
from headrace.engine.backends.sampling import SampleRow, SamplingBatch

_TOKENS, _WIDTH, _OUTPUTS = 19, 70, 102  # none a multiple of a vector, a panel or a tile
_TOLERANCE = 0.03  # of the largest value: bfloat16 rounds to 0.002, a wrong kernel is off by 1


def first_disagreement(backend: Backend, reference: Backend) -> str | None:
    """The name of an operation on which the two differ, if there is one."""
    expected = _results(reference)
    for name, result in _results(backend).items():
        if not (result - expected[name]).abs().max() <= _TOLERANCE * expected[name].abs().max():
            return name
    return None


def _results(ops: Backend) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    x, weight = random(_TOKENS, _WIDTH), random(_OUTPUTS, _WIDTH) / _WIDTH**0.5
    linear = ops.pack(weight, random(_OUTPUTS), lookup=True)
    residual, norm = random(_TOKENS, _OUTPUTS), Norm(random(_OUTPUTS), 1e-5)
    row = SampleRow(uniform=0.5, temperature=0.8, top_k=50, top_p=0.9, top_logprobs=3)
    draws = ops.sample(random(1, 300), SamplingBatch.of([row]))
    return {
        "embed": ops.embed(linear, torch.tensor([0, _OUTPUTS - 1])),
        "linear": ops.linear(x, linear),
        "gated_linear": ops.gated_linear(x[:1], ops.pack_gated(weight, weight.flip(0), "silu")),
        "project_residual": ops.project_residual(x, linear, residual, norm, None),
        "quantized linear": _quantized(ops, x, weight),
        "mix_experts": _mix_experts(ops, x, weight, residual.clone(), norm),
        "attend": _attend(ops, random(_TOKENS, 4 * 80)),
        "gated_delta": run_delta_layer(ops, 1, 2, 20, 70, [_TOKENS - 1, 1]),
        "sigmoid_gate": ops.sigmoid_gate(x.clone(), x.flip(0)),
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


def _mix_experts(ops: Backend, x: Tensor, weight: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    each = [Expert(part, part.flip(0), weight[:, : len(part)]) for part in weight.chunk(3)]
    # The bias settles the choice, so that no rounding can.
    router = Router(weight[:3] / 10, torch.tensor([1.0, -5, 0]), chosen=2, renormalize=True)
    return ops.mix_experts(x, ops.pack_experts(router, each, "silu"), residual, norm)


def _attend(ops: Backend, qkv: Tensor) -> Tensor:
    batch = ops.stage(simple_batch([([0] * _TOKENS, 0, [0, 1])], block_size=16))
    rope = Rope(0.7 ** torch.arange(40, dtype=torch.float64))
    cache = ops.allocate_cache(CacheShape(1, 1, 80), blocks=2, block_size=16)
    return ops.attend(qkv, Attention(2, 1, 80, 80**-0.5, rope), cache, 0, batch)
