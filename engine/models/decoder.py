"""The decoder-only transformer, written once against the backend's operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from torch import Tensor

from headrace.engine.backends.base import Backend, CacheShape, Experts
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.backends.layers import Attention, GatedDelta, Linear, Norm
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.info import ModelInfo
from headrace.engine.models.base import Model


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token takes beside its own experts, weighted by a sigmoid."""

    gate_up: Linear
    down: Linear
    gate: Linear  # one output


@dataclass(frozen=True)
class Layer:
    input_norm: Norm
    qkv: Linear
    attention: Attention | GatedDelta  # the second has no keys and values, but a state
    attention_out: Linear
    mlp_norm: Norm
    gate_up: Linear | None = None
    down: Linear | None = None
    attention_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None
    experts: Experts | None = None  # in place of `gate_up` and `down`
    shared_expert: SharedExpert | None = None
    attention_gate: Linear | None = None  # its sigmoid scales attention's result


@dataclass(eq=False)
class Decoder(Model):
    info: ModelInfo
    backend: Backend
    embedding: Linear
    layers: list[Layer]
    final_norm: Norm
    head: Linear
    embedding_scale: float = 1.0

    def __post_init__(self) -> None:
        kinds = [layer.attention for layer in self.layers]
        cached = [kind for kind in kinds if isinstance(kind, Attention)]
        self.cache_shape = CacheShape(len(cached), cached[0].kv_heads, cached[0].head_dim)
        self.layer_windows = [attention.window for attention in cached]
        if sizes := [kind.state_size for kind in kinds if isinstance(kind, GatedDelta)]:
            self.state_shape = len(sizes), max(sizes)

    def bind(self, cache: KVCache, cache_layers: Sequence[int] = ()) -> None:
        places = cache_layers or range(self.cache_shape.layers)
        self._stack = self.backend.compile(partial(self._run_layers, cache, places))

    def embed(self, batch: StagedBatch) -> Tensor:
        return self.backend.embed(self.embedding, batch.token_ids, self.embedding_scale)

    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        return self._stack(embeddings, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.backend.logits(hidden, self.head)

    def _run_layers(
        self, cache: KVCache, cache_layers: Sequence[int], residual: Tensor, batch: StagedBatch
    ) -> Tensor:
        ops = self.backend
        next_norms = [layer.input_norm for layer in self.layers[1:]] + [self.final_norm]
        x = ops.norm(residual, self.layers[0].input_norm)
        places, state_layers = iter(cache_layers), count()
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            qkv, gate = ops.linear(x, layer.qkv), layer.attention_gate
            gates = None if gate is None else ops.linear(x, gate)
            if isinstance(layer.attention, GatedDelta):
                x = ops.gated_delta(qkv, layer.attention, self.states, next(state_layers), batch)
            else:
                x = ops.attend(qkv, layer.attention, cache, next(places), batch)
            x = x if gates is None else ops.sigmoid_gate(x, gates)
            x = ops.project_residual(
                x, layer.attention_out, residual, layer.mlp_norm, layer.attention_out_norm
            )
            x = self._feed_forward(layer, x, residual, next_norm)
        return x

    def _feed_forward(self, layer: Layer, x: Tensor, residual: Tensor, next_norm: Norm) -> Tensor:
        ops = self.backend
        if (shared := layer.shared_expert) is not None:
            inner = ops.sigmoid_gate(
                ops.gated_linear(x, shared.gate_up), ops.linear(x, shared.gate)
            )
            ops.project_residual(inner, shared.down, residual, next_norm, None)
        if layer.experts is not None:
            return ops.mix_experts(x, layer.experts, residual, next_norm)
        assert layer.gate_up is not None and layer.down is not None
        x = ops.gated_linear(x, layer.gate_up)
        return ops.project_residual(x, layer.down, residual, next_norm, layer.mlp_out_norm)
