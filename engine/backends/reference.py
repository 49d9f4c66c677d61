"""Every operation in plain torch, on any device: the fallback, and the oracle for the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import (
    Activation,
    Attention,
    Backend,
    CacheShape,
    Expert,
    Experts,
    GatedDelta,
    KVCache,
    Linear,
    Norm,
    Rope,
    Router,
    StagedBatch,
)
from headrace.engine.backends.batch import Batch
from headrace.engine.backends.lora import LoraBank, ReferenceBank, ReferenceSlots
from headrace.engine.backends.quantized import QuantizedWeight, Weight, concat
from headrace.engine.backends.reference_delta import gated_delta
from headrace.engine.backends.reference_sampling import resolve_pending, sample_row
from headrace.engine.backends.sampling import SamplingBatch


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
class DenseExperts(Experts):
    router: Linear
    gate_up: list[Linear]
    down: list[Linear]


def dense_router(router: Router, device: torch.device, dtype: torch.dtype) -> DenseLinear:
    experts, inputs = router.weight.shape
    bias = None if router.bias is None else router.bias.to(device, torch.float32, copy=True)
    return DenseLinear(inputs, experts, router.weight.to(device, dtype, copy=True), bias)


class DenseCache(KVCache):
    def __init__(self, data: Tensor) -> None:
        self.data = data  # [layers, keys or values, blocks, block_size, kv_heads, head_dim]
        self.layers, self.block_size = data.shape[0], data.shape[3]

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.data[:, :, target] = self.data[:, :, source]

    def copy_layers(self, slots: Sequence[int], sources: range, targets: range) -> None:
        by_slot, index = self.data.flatten(2, 3), list(slots)
        for source, target in zip(sources, targets, strict=True):
            by_slot[target][:, index] = by_slot[source][:, index]

    def block_views(self) -> list[Tensor]:
        return [self.data.view(torch.uint8).movedim(2, 0)]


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

    def pack_experts(
        self, router: Router, experts: Sequence[Expert], activation: Activation
    ) -> Experts:
        def pack(parts: list[Weight], bias: Tensor | None) -> Linear:
            if not mxfp4.is_packed(parts[0]):
                if len(parts) == 1:
                    return self.pack(parts[0], bias)
                return self.pack_gated(parts[0], parts[1], activation, bias)
            outputs, inputs = mxfp4.shape_of(parts[0])
            bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
            blocks = concat(parts)
            assert isinstance(blocks, Tensor)
            blocks = blocks.to(self.device, copy=True)
            return DenseLinear(inputs, outputs, blocks, bias, activation)

        return DenseExperts(
            router.chosen,
            router.renormalize,
            dense_router(router, self.device, self.dtype),
            [pack([expert.gate, expert.up], expert.gate_up_bias) for expert in experts],
            [pack([expert.down], expert.down_bias) for expert in experts],
        )

    def allocate_cache(self, shape: CacheShape, blocks: int, block_size: int) -> KVCache:
        size = (shape.layers, 2, blocks, block_size, shape.kv_heads, shape.head_dim)
        return DenseCache(torch.empty(size, dtype=self.cache_dtype, device=self.device))

    def token_bytes(self, shape: CacheShape) -> int:
        return super().token_bytes(shape) // self.dtype.itemsize * self.cache_dtype.itemsize

    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        return ReferenceBank(self.device, self.dtype)

    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        token_ids = torch.from_numpy(batch.token_ids).to(self.device, torch.long)
        return StagedBatch(batch, resolve_pending(token_ids, previous))

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        assert isinstance(table, DenseLinear | QuantizedLinear)
        return mxfp4.widen(table.weight[token_ids]) * scale

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)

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
        assert isinstance(weight, DenseLinear | QuantizedLinear)
        gate, up = self.linear(x, weight).chunk(2, dim=-1)
        if weight.activation == "silu":
            return F.silu(gate) * up
        if weight.activation == "clamped_swiglu":
            gate = gate.clamp(max=7)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
        return F.gelu(gate, approximate="tanh") * up

    def project_residual(
        self, x: Tensor, weight: Linear, residual: Tensor, norm: Norm, branch_norm: Norm | None
    ) -> Tensor:
        branch = self.linear(x, weight)
        residual += branch if branch_norm is None else self.norm(branch, branch_norm)
        return self.norm(residual, norm)

    def mix_experts(self, x: Tensor, experts: Experts, residual: Tensor, norm: Norm) -> Tensor:
        assert isinstance(experts, DenseExperts)
        logits, order = self.linear(x, experts.router).sort(dim=-1, descending=True, stable=True)
        shares = (logits[:, : experts.chosen] if experts.renormalize else logits).softmax(dim=-1)
        chosen = order[:, : experts.chosen]
        for expert in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == expert)
            inner = self.gated_linear(x[tokens], experts.gate_up[expert])
            share = shares[tokens, ranks, None]
            residual[tokens] += self.linear(inner, experts.down[expert]) * share
        return self.norm(residual, norm)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: KVCache,
        cache_layer: int,
        batch: StagedBatch,
    ) -> Tensor:
        assert isinstance(cache, DenseCache)
        host = batch.host
        group, layer = divmod(cache_layer, cache.layers)
        heads = [attention.heads, attention.kv_heads, attention.kv_heads]
        q, k, v = qkv.float().unflatten(1, (-1, attention.head_dim)).split(heads, dim=1)
        if attention.query_norm is not None:
            q = self.norm(q, attention.query_norm)
        if attention.key_norm is not None:
            k = self.norm(k, attention.key_norm)
        positions = torch.from_numpy(host.positions).to(self.device, torch.long)
        slots = torch.from_numpy(host.slots[group]).to(self.device, torch.long)
        new = torch.stack([_rotate(k, positions, attention.rope), v])
        if self.cache_dtype.itemsize == 1:  # FP8 has no infinity, and would overflow to NaN
            new.clamp_(torch.finfo(self.cache_dtype).min, torch.finfo(self.cache_dtype).max)
        cache.data[layer].flatten(1, 2)[:, slots] = new.to(self.cache_dtype)

        results = []
        for s, table in enumerate(host.block_tables[group]):
            own = slice(host.starts[s], host.starts[s + 1])
            sinks, window, dropped = int(host.sinks[s]), int(host.windows[s]), int(host.dropped[s])
            last = int(host.positions[own][-1])
            blocks = table[: (last - dropped) // cache.block_size + 1].tolist()
            stored = cache.data[layer][:, blocks].flatten(1, 2)[:, : last - dropped + 1]
            key_positions = torch.arange(stored.shape[1], device=self.device)
            key_positions[sinks:] += dropped
            results.append(
                _attend(q[own], positions[own], stored, key_positions, sinks, window, attention)
            )
        return torch.cat(results).flatten(1)

    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, layer: int, batch: StagedBatch
    ) -> Tensor:
        return gated_delta(projected, delta, states[:, layer], batch.host)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self.linear(hidden, head)

    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        listed, columns = map(rows.row, range(len(rows))), rows.columns
        return torch.stack([sample_row(logits[r.source], r, columns, previous) for r in listed])


def _matmul(x: Tensor, weight: Weight) -> Tensor:
    """x @ weight.T in float32, widening a slice of a narrower weight at a time."""
    slices = weight.split(max(1, (1 << 20) // mxfp4.shape_of(weight)[1]))
    return torch.cat([F.linear(x.float(), mxfp4.widen(rows)) for rows in slices], dim=-1)


def _rotate(x: Tensor, positions: Tensor, rope: Rope | None) -> Tensor:
    """x: [T, heads, head_dim]."""
    if rope is None:
        return x
    angles = positions[:, None, None] * rope.frequencies  # [T, 1, R]
    cos, sin = (angles.cos() * rope.scale).float(), (angles.sin() * rope.scale).float()
    half = len(rope.frequencies)
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _attend(
    q: Tensor,  # [Q, heads, head_dim], not yet rotated
    positions: Tensor,  # [Q]
    stored: Tensor,  # [keys or values, J, kv_heads, head_dim]
    key_positions: Tensor,  # [J]
    sinks: int,
    window: int,
    attention: Attention,
) -> Tensor:
    keys, values = stored.float().transpose(1, 2).unsqueeze(2)  # each [kv_heads, 1, J, head_dim]

    def score(at: Tensor, seen: slice) -> tuple[Tensor, Tensor]:
        rotated = _rotate(q, at, attention.rope).transpose(0, 1)
        grouped = rotated.unflatten(0, (attention.kv_heads, -1))  # [kv_heads, group, Q, head_dim]
        return grouped @ keys[:, :, seen].mT, at[:, None] - key_positions[seen]

    scores, distance = score(positions, slice(None))
    visible = distance >= 0
    if window:
        visible &= (distance < window) | (key_positions < sinks)
        near = positions.clamp(max=sinks + window - 1)
        scores[..., :sinks], distance[:, :sinks] = score(near, slice(sinks))
    if attention.window:
        visible &= distance < attention.window
    scores = (scores * attention.scale).masked_fill(~visible, -torch.inf)
    weights = scores.softmax(dim=-1)
    if attention.sinks is not None:  # the keys share what the learned sink leaves
        learned = attention.sinks.view(attention.kv_heads, -1, 1, 1)
        weights *= (scores.logsumexp(dim=-1, keepdim=True) - learned).sigmoid()
    values = values.masked_fill(~visible.any(dim=0)[:, None], 0)
    return torch.matmul(weights, values).flatten(0, 1).transpose(0, 1)
