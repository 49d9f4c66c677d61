"""Gemma 4: the one decoder, with heads whose size differs by layer, and what its variants add.

Between the backend's operations it only copies, adds and multiplies elementwise, which is exact in
any batch. The CPU backend cannot record those, so there the operations are called one by one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from headrace.engine.backends.base import CacheShape, Experts
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.backends.layers import Attention, Linear, Norm
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.models.decoder import Decoder, Layer

HeadShape = tuple[int, int]  # KV heads, and their size


@dataclass(frozen=True)
class Mixture:
    """Experts beside the MLP. Each of the two has a norm on its output, and then their sum has."""

    input_norm: Norm
    experts: Experts
    experts_norm: Norm
    mlp_norm: Norm


@dataclass(frozen=True)
class InputBranch:
    """A third branch, in which the residual gates the token's own embedding for this layer."""

    gate: Linear
    down: Linear
    norm: Norm


@dataclass(frozen=True)
class Additions:
    source: int  # the layer whose keys and values this one uses: itself, or an earlier one
    value_norm: Norm
    mixture: Mixture | None
    input_branch: InputBranch | None
    scale: float  # of the residual, at the layer's end


@dataclass(frozen=True)
class LayerInputs:
    """Makes each layer's own embedding, of size P, from a table and the token's main embedding."""

    table: Linear  # [V, layers * P]
    projection: Linear
    norm: Norm


class SplitCache(KVCache):
    """A cache for each shape of head, all under one block table."""

    def __init__(self, parts: dict[HeadShape, KVCache], layers: int, block_size: int) -> None:
        self.parts, self.layers, self.block_size = parts, layers, block_size

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for part in self.parts.values():
            part.copy_blocks(sources, targets)

    def copy_layers(self, slots: Sequence[int], sources: range, targets: range) -> None:
        raise NotImplementedError("only a looped model copies layers")

    def block_views(self) -> list[Tensor]:
        return [view for part in self.parts.values() for view in part.block_views()]


@dataclass(eq=False, kw_only=True)
class Gemma4(Decoder):
    additions: list[Additions]
    layer_inputs: LayerInputs | None
    logit_cap: float | None

    def __post_init__(self) -> None:
        self._owners: dict[HeadShape, list[int]] = {}  # the layers that have keys of their own
        for index, (layer, added) in enumerate(zip(self.layers, self.additions, strict=True)):
            if added.source == index:
                self._owners.setdefault(_head_shape(layer), []).append(index)
        # The engine sizes the cache by one shape, so this is one that takes as many bytes.
        unit = math.gcd(*(size for _, size in self._owners))
        width = sum(math.prod(shape) * len(owners) for shape, owners in self._owners.items())
        self.cache_shape = CacheShape(width // unit, 1, unit)

    def allocate_cache(self, shape: CacheShape, blocks: int, block_size: int) -> KVCache:
        parts = {
            heads: self.backend.allocate_cache(CacheShape(len(owners), *heads), blocks, block_size)
            for heads, owners in self._owners.items()
        }
        return SplitCache(parts, shape.layers, block_size)

    def bind(self, cache: KVCache, cache_layers: Sequence[int] = ()) -> None:
        assert isinstance(cache, SplitCache)
        stack = partial(self._run, cache)
        self._stack = stack if self.backend.name == "cpu" else self.backend.compile(stack)

    def embed(self, batch: StagedBatch) -> Tensor:
        """[T, H + layers * P]: the rows of both tables, side by side."""
        main = super().embed(batch)
        if (inputs := self.layer_inputs) is None:
            return main
        own = self.backend.embed(inputs.table, batch.token_ids, len(inputs.norm.weight) ** 0.5)
        return torch.cat([main, own], dim=1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _run(self, cache: SplitCache, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        ops, hidden = self.backend, self.info.hidden_size
        residual = embeddings[:, :hidden].contiguous()
        own_inputs = self._own_inputs(residual, embeddings[:, hidden:])
        kept = {added.source for index, added in enumerate(self.additions) if added.source < index}
        shared: dict[int, Tensor] = {}
        for index, (layer, added) in enumerate(zip(self.layers, self.additions, strict=True)):
            projected = ops.linear(ops.norm(residual, layer.input_norm), layer.qkv)
            queries = projected[:, : layer.attention_out.inputs]
            if added.source == index:
                kv = self._keys_and_values(projected[:, queries.shape[1] :], layer, added)
            else:  # they are stored once more, in the same place and with the same bits
                kv = shared[added.source]
            if index in kept:
                shared[index] = kv
            heads = _head_shape(layer)
            place = (cache.parts[heads], self._owners[heads].index(added.source))
            x = ops.attend(torch.cat([queries, kv], dim=1), _attention(layer), *place, batch)
            x = ops.project_residual(
                x, layer.attention_out, residual, layer.mlp_norm, layer.attention_out_norm
            )
            residual += self._mlp(x, residual, layer, added.mixture)
            if (branch := added.input_branch) is not None:
                x = ops.gated_linear(residual, branch.gate) * own_inputs[index]
                residual += ops.norm(ops.linear(x, branch.down), branch.norm)
            residual *= added.scale
        return ops.norm(residual, self.final_norm)

    def _own_inputs(self, main: Tensor, looked_up: Tensor) -> Sequence[Tensor]:
        """[T, P] for each layer."""
        if (inputs := self.layer_inputs) is None:
            return ()
        projected = self.backend.linear(main, inputs.projection) * main.shape[1] ** -0.5
        mixed = (self._norm_each(projected, inputs.norm) + looked_up) * 0.5**0.5
        return torch.chunk(mixed, len(self.layers), dim=1)

    def _keys_and_values(self, projected: Tensor, layer: Layer, added: Additions) -> Tensor:
        width = math.prod(_head_shape(layer))
        keys, values = projected[:, :width], projected[:, -width:]  # the same, in some layers
        return torch.cat([keys, self._norm_each(values, added.value_norm)], dim=1)

    def _mlp(self, x: Tensor, residual: Tensor, layer: Layer, mixture: Mixture | None) -> Tensor:
        ops = self.backend
        assert layer.gate_up and layer.down and layer.mlp_out_norm
        x = ops.linear(ops.gated_linear(x, layer.gate_up), layer.down)
        if mixture is not None:
            routed, total = ops.norm(residual, mixture.input_norm), torch.zeros_like(residual)
            mixed = ops.mix_experts(routed, mixture.experts, total, mixture.experts_norm)
            x = ops.norm(x, mixture.mlp_norm) + mixed
        return ops.norm(x, layer.mlp_out_norm)

    def _norm_each(self, x: Tensor, norm: Norm) -> Tensor:
        """Each run of columns that is as long as the norm's weight, by itself."""
        return self.backend.norm(x.reshape(-1, len(norm.weight)), norm).view(x.shape)


def _head_shape(layer: Layer) -> HeadShape:
    return _attention(layer).kv_heads, _attention(layer).head_dim


def _attention(layer: Layer) -> Attention:
    assert isinstance(layer.attention, Attention)
    return layer.attention
