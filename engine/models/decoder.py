"""The decoder-only transformer, written once against the backend's operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from headrace.engine.backends.base import (
    Attention,
    Backend,
    CacheShape,
    Experts,
    KVCache,
    Linear,
    Norm,
    StagedBatch,
)
from headrace.engine.info import ModelInfo
from headrace.engine.models.base import Model


@dataclass(frozen=True)
class Layer:
    input_norm: Norm
    qkv: Linear
    attention: Attention
    attention_out: Linear
    mlp_norm: Norm
    gate_up: Linear | None = None
    down: Linear | None = None
    attention_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None
    experts: Experts | None = None  # in place of `gate_up` and `down`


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
        attention = self.layers[0].attention
        self.cache_shape = CacheShape(len(self.layers), attention.kv_heads, attention.head_dim)
        self.layer_windows = [layer.attention.window for layer in self.layers]

    def bind(self, cache: KVCache, cache_layers: Sequence[int] = ()) -> None:
        places = cache_layers or range(len(self.layers))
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
        for layer, cache_layer, next_norm in zip(
            self.layers, cache_layers, next_norms, strict=True
        ):
            x = ops.attend(ops.linear(x, layer.qkv), layer.attention, cache, cache_layer, batch)
            x = ops.project_residual(
                x, layer.attention_out, residual, layer.mlp_norm, layer.attention_out_norm
            )
            x = self._feed_forward(layer, x, residual, next_norm)
        return x

    def _feed_forward(self, layer: Layer, x: Tensor, residual: Tensor, next_norm: Norm) -> Tensor:
        ops = self.backend
        if layer.experts is not None:
            return ops.mix_experts(x, layer.experts, residual, next_norm)
        assert layer.gate_up is not None and layer.down is not None
        x = ops.gated_linear(x, layer.gate_up)
        return ops.project_residual(x, layer.down, residual, next_norm, layer.mlp_out_norm)
