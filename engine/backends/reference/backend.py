"""The seam's operations in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Batch
from headrace.engine.backends.kv_cache import CacheLayer, KVCache, dense_token_bytes
from headrace.engine.backends.layers import (
    GATE_SOFTCAP,
    UP_SOFTCAP,
    Activation,
    Attention,
    Clip,
    Convolution,
    DepthQueries,
    Expert,
    GatedDelta,
    GroupedLinear,
    Indexer,
    LatentHeads,
    Linear,
    Norm,
    PackedExperts,
    PackedRouter,
    RelativeBias,
    Rope,
    Router,
    SelectiveScan,
)
from headrace.engine.backends.lora import LoraBank, ReferenceBank, ReferenceSlots
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.quantized import QuantizedWeight, Weight, concat
from headrace.engine.backends.reference import attention as paged
from headrace.engine.backends.reference import sparse
from headrace.engine.backends.reference.cache import DenseCache
from headrace.engine.backends.reference.recurrent import (
    convolution_step,
    delta_step,
    dynamic_convolution_step,
    recur,
    scan_step,
)
from headrace.engine.backends.reference.routing import route
from headrace.engine.backends.reference.sampling import resolve_pending, sample_row
from headrace.engine.backends.sampling import SamplingBatch
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import TokenSpec

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu2": lambda x: F.relu(x).square(),
}


@dataclass(eq=False)
class DenseLinear(Linear):
    weight: Tensor  # [N, K]; gate above up if gated
    bias: Tensor | None
    activation: Activation | None = None


@dataclass(eq=False)
class QuantizedLinear(Linear):
    weight: QuantizedWeight  # [N, K]; gate above up if gated
    bias: Tensor | None
    activation: Activation | None = None


@dataclass(eq=False)
class DenseGroups(GroupedLinear):
    each: list[Linear]


@dataclass(eq=False)
class DenseRouter(PackedRouter):
    logits: Linear
    rule: Router


@dataclass(eq=False)
class DenseExperts(PackedExperts):
    gate_up: list[Linear]
    down: list[Linear]
    ungated: Activation | None  # the activation, if they have no gate


def dense_router(router: Router, device: torch.device, dtype: torch.dtype) -> DenseLinear:
    experts, inputs = router.weight.shape
    bias = None if router.bias is None else router.bias.to(device, torch.float32, copy=True)
    return DenseLinear(inputs, experts, router.weight.to(device, dtype, copy=True), bias)


class ReferenceBackend(Backend):
    name = "reference"
    instruction_set = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.dtype = self.cache_dtype = dtype
        self.activation_dtype = torch.float32

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        outputs, inputs = weight.shape
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        if isinstance(weight, QuantizedWeight):
            return QuantizedLinear(inputs, outputs, weight.to(self.device), bias)
        return DenseLinear(inputs, outputs, weight.to(self.device, self.dtype, copy=True), bias)

    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        packed = self.pack(concat([gate, up]), bias)
        assert isinstance(packed, DenseLinear | QuantizedLinear)
        packed.outputs, packed.activation = len(gate), activation
        return packed

    def pack_grouped(self, weights: Sequence[Weight]) -> GroupedLinear:
        outputs, inputs = weights[0].shape
        return DenseGroups(len(weights), inputs, outputs, [self.pack(each) for each in weights])

    def pack_router(self, router: Router) -> PackedRouter:
        logits = dense_router(router, self.device, self.dtype)
        return DenseRouter(logits.outputs, router.chosen, logits, router)

    def pack_experts(self, experts: Sequence[Expert], activation: Activation) -> PackedExperts:
        def pack(gate: Weight | None, weight: Weight, bias: Tensor | None) -> Linear:
            if not mxfp4.is_packed(weight):
                if gate is None:
                    return self.pack(weight, bias)
                return self.pack_gated(gate, weight, activation, bias)
            outputs, inputs = mxfp4.shape_of(weight)
            bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
            blocks = weight if gate is None else concat([gate, weight])
            assert isinstance(blocks, Tensor)
            blocks = blocks.to(self.device, copy=True)
            return DenseLinear(inputs, outputs, blocks, bias, activation)

        return DenseExperts(
            len(experts),
            [pack(expert.gate, expert.up, expert.gate_up_bias) for expert in experts],
            [pack(None, expert.down, expert.down_bias) for expert in experts],
            activation if experts[0].gate is None else None,
        )

    def allocate_cache(self, layout: CacheLayout, blocks: int, block_size: int) -> KVCache:
        return DenseCache(layout, blocks, block_size, self.cache_dtype, self.device)

    def token_bytes(self, spec: TokenSpec) -> int:
        return dense_token_bytes(spec, self.cache_dtype.itemsize)

    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        return ReferenceBank(self.device, self.dtype)

    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        token_ids = torch.from_numpy(batch.token_ids).to(self.device, torch.long)
        return StagedBatch(batch, resolve_pending(token_ids, previous))

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        assert isinstance(table, DenseLinear | QuantizedLinear)
        return mxfp4.widen(table.weight[token_ids]) * scale

    def scale_by_position(self, x: Tensor, beta: float, period: int, batch: StagedBatch) -> Tensor:
        periods = torch.from_numpy(batch.host.rotary // period).to(self.device, torch.float32)
        return x * (1 + beta * periods.log1p())[:, None]

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x.float())

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        runs = x.float().unflatten(-1, (norm.groups, -1))
        return F.rms_norm(runs, runs.shape[-1:], eps=norm.eps).flatten(-2) * norm.weight

    def clip(self, x: Tensor, clip: Clip, batch: StagedBatch) -> Tensor:
        weighted = x.float() if clip.weight is None else x * clip.weight
        heads = weighted.unflatten(1, (clip.heads, -1))
        heads = heads * (clip.limit / (heads.norm(dim=2, keepdim=True) + 1e-6)).clamp(max=1)
        counts = torch.from_numpy(batch.host.rotary + 1).to(self.device, torch.float32)
        scales = 1 + clip.alpha * (counts / clip.floor).clamp(min=1).log()
        return torch.mul(heads.flatten(1), scales[:, None])

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        y = self._multiply(x, weight)
        if isinstance(weight.lora, ReferenceSlots):
            weight.lora.add_to(y, x)
        return y

    def _multiply(self, x: Tensor, weight: Linear) -> Tensor:
        assert isinstance(weight, DenseLinear | QuantizedLinear)
        y = _matmul(x, weight.weight)
        return y if weight.bias is None else y + weight.bias

    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        assert isinstance(weight, DenseLinear | QuantizedLinear) and weight.activation
        gate, up = self.linear(x, weight).chunk(2, dim=-1)
        if weight.activation == "clamped_swiglu":
            gate = gate.clamp(max=7)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
        if weight.activation == "softcapped_swiglu":
            capped = GATE_SOFTCAP * torch.tanh(gate / GATE_SOFTCAP) * gate.sigmoid()
            return capped * UP_SOFTCAP * torch.tanh(up / UP_SOFTCAP)
        return self.activate(gate, weight.activation) * up

    def grouped_linear(self, x: Tensor, weight: GroupedLinear) -> Tensor:
        assert isinstance(weight, DenseGroups)
        pairs = zip(x.chunk(weight.groups, dim=1), weight.each, strict=True)
        return torch.cat([self.linear(*pair) for pair in pairs], dim=1)

    def route(self, x: Tensor, router: PackedRouter) -> Tensor:
        assert isinstance(router, DenseRouter)
        return route(self.linear(x, router.logits), router.rule)

    def mix_experts(self, x: Tensor, routes: Tensor, experts: PackedExperts) -> Tensor:
        assert isinstance(experts, DenseExperts)
        chosen, weights = routes.chunk(2, dim=1)
        total = torch.zeros(len(x), experts.down[0].outputs, device=self.device)
        for expert in chosen.long().unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            own, first = x[tokens], experts.gate_up[expert]
            if experts.ungated:
                inner = self.activate(self.linear(own, first), experts.ungated)
            else:
                inner = self.gated_linear(own, first)
            total[tokens] += self.linear(inner, experts.down[expert]) * weights[tokens, ranks, None]
        return total

    def store(
        self,
        keys: Tensor,
        values: Tensor,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> None:
        paged.store(keys, values, attention, cache, batch.host)

    def attend(
        self, queries: Tensor, attention: Attention, cache: CacheLayer, batch: StagedBatch
    ) -> Tensor:
        return paged.attend(queries, attention, cache, batch.host)

    def attend_relative(
        self,
        queries: Tensor,
        mixes: Tensor,
        sinks: Tensor,
        attention: Attention,
        bias: RelativeBias,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        by_distance = mixes.float().unflatten(1, (attention.heads, -1)) @ bias.profiles
        relative = paged.Relative(by_distance, sinks.float())
        return paged.attend(queries, attention, cache, batch.host, relative=relative)

    def store_latent(
        self, latent: Tensor, key: Tensor, heads: LatentHeads, cache: CacheLayer, batch: StagedBatch
    ) -> None:
        paged.store_latent(latent, key, heads, cache, batch.host)

    def attend_latent(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        heads: LatentHeads,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return paged.attend_latent(latent_queries, rope_queries, heads, cache, batch.host)

    def mix_streams(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        return (x.float() * gates.float().sigmoid()).reshape(len(x), streams, -1).sum(dim=1)

    def add_to_streams(self, x: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
        return x + (2 * gates.float().sigmoid()[:, :, None] * branch[:, None]).flatten(1)

    def mix_depths(self, earlier: Tensor, x: Tensor, queries: DepthQueries) -> Tensor:
        width = x.shape[1]
        states = self.concat(earlier, x).float().unflatten(1, (-1, width))
        states = F.rms_norm(states, (width,), eps=queries.eps)
        weights = torch.softmax(queries.weight @ states.mT * width**-0.5, dim=2)
        return (weights @ states).flatten(1)

    def gate_by_match(self, value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        width = value.shape[1]
        match = (keys.float() * queries).unflatten(1, (-1, width)).sum(dim=2) * width**-0.5
        gates = torch.sigmoid(match.sign() * match.abs().clamp(min=1e-6).sqrt())
        return (gates[:, :, None] * value[:, None]).flatten(1)

    def with_turns(self, x: Tensor, rope: Rope, batch: StagedBatch) -> Tensor:
        return paged.with_turns(x, rope, batch.host)

    def store_index(
        self, key: Tensor, turns: Tensor, indexer: Indexer, cache: CacheLayer, batch: StagedBatch
    ) -> None:
        sparse.store_index(key, turns, indexer, cache, batch.host)

    def choose_groups(
        self,
        queries: Tensor,
        turns: Tensor,
        indexer: Indexer,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return sparse.choose_groups(queries, turns, indexer, cache, batch.host)

    def attend_groups(
        self,
        queries: Tensor,
        groups: Tensor,
        ratio: int,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return paged.attend(queries, attention, cache, batch.host, (groups, ratio))

    def convolve(
        self, x: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return recur(partial(convolution_step, convolution), x, states, batch.host)

    def convolve_dynamic(
        self, x: Tensor, taps: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        step = partial(dynamic_convolution_step, convolution)
        return recur(step, self.concat(x, taps), states, batch.host)

    def selective_scan(
        self, x: Tensor, steps: Tensor, scan: SelectiveScan, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return recur(partial(scan_step, scan), self.concat(x, steps), states, batch.host)

    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return recur(partial(delta_step, delta), projected, states, batch.host)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self.linear(hidden, head)

    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        listed, columns = map(rows.row, range(len(rows))), rows.columns
        return torch.stack([sample_row(logits[r.source], r, columns, previous) for r in listed])


def _matmul(x: Tensor, weight: Weight) -> Tensor:
    """x @ weight.T in float32, widening a slice of a narrower weight at a time."""
    slices = weight.split(max(1, (1 << 20) // mxfp4.shape_of(weight)[1]))
    return torch.cat([F.linear(x.float(), mxfp4.widen(rows)) for rows in slices], dim=-1)
