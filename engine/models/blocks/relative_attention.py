"""Inkling's attention, where a learned bias by query and distance takes the rotation's place."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends.layers import Attention, Clip, Norm, RelativeBias
from headrace.engine.cache.specs import PagedKV
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.residual_convolution import (
    DynamicConvolution,
    ResidualConvolution,
)
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Vector
from headrace.engine.models.weights import Weights

_QUERY, _KEY, _VALUE, _OUTPUT = (f"{part}_proj.linear" for part in "qkvo")
_GATE, _SINK, _QUERY_GAIN = "o_proj.gate_proj", "sink_proj", "q_proj.norm.scale"
_MIX, _MIX_GAIN, _PROFILES = (
    f"relative_position_bias.{part}" for part in ("linear", "norm.scale", "proj")
)


class RelativeAttention(Block):
    """Each token has a sink and an output gate of its own. Keys and values are convolved.

    A layer without a window has dynamic taps, and queries that grow with a long context.
    """

    name = "self_attn"

    def __init__(self, config: ModelConfig, *, sliding: bool) -> None:
        shard, hidden, prefix = config.shard, config.hidden_size, "swa_" if sliding else ""
        heads, kv_heads, size = (
            config.size(prefix + key)
            for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
        )
        if heads % kv_heads:
            raise ValueError(f"{prefix}num_attention_heads is not a multiple of the KV heads")
        even = heads % shard.size == 0 and shard.divides(kv_heads)
        shard.require(even, f"{heads} heads and {kv_heads} KV heads")

        own, own_kv = shard.head_count(heads), shard.head_count(kv_heads)
        window = config.size("sliding_window_size") if sliding else 0
        self.attention = Attention(own, own_kv, size, size**-0.5, window=window)
        self.cache_spec, self.attention_width = PagedKV(own_kv, size, window), heads * size
        self._eps, self._profiles = float(config["rms_norm_eps"]), config.size("d_rel")

        limit = config.multiplier("qk_l2_clip_threshold")
        alpha = 0.0 if sliding else float(config["log_scaling_alpha"])
        self._key_clip = Clip(own_kv, limit)
        self._query_clip = Clip(own, limit, None, alpha, config.size("log_scaling_n_floor"))
        self._mix_clip = replace(self._query_clip, limit=config.multiplier("rel_l2_clip_threshold"))

        self._convolutions = self.children = [
            ResidualConvolution(config, name, kv_heads * size, shard.heads(kv_heads, size))
            if sliding
            else DynamicConvolution(config, name, kv_heads, size)
            for name in ("k_proj.sconv", "v_proj.sconv")
        ]

        def by_head(count: int, width: int) -> Matrix:
            return Matrix(count * width, hidden, (shard.heads(count, width),))

        self.parameters = {
            **dict.fromkeys((_QUERY, _GATE), by_head(heads, size)),
            **dict.fromkeys((_KEY, _VALUE), by_head(kv_heads, size)),
            _MIX: by_head(heads, self._profiles),
            _SINK: by_head(heads, 1),
            _OUTPUT: Matrix(hidden, heads * size, columns=shard.heads(heads, size)),
            _QUERY_GAIN: Vector((heads, size), (shard.heads(heads),)),
            _MIX_GAIN: Vector((heads, self._profiles), (shard.heads(heads),)),
            _PROFILES: Vector((self._profiles, window or config.size("rel_extent"))),
        }

    def load(self, weights: Weights) -> None:
        # The sinks' rows stay apart: files leave them as floats, which would slow the others.
        self._queries, self._sinks = weights.linear(_QUERY, _GATE, _MIX), weights.linear(_SINK)
        self._keys, self._values, self._output = map(weights.linear, (_KEY, _VALUE, _OUTPUT))
        self._query_clip = replace(self._query_clip, weight=weights.vector(_QUERY_GAIN).flatten())
        self._mix_clip = replace(self._mix_clip, weight=weights.vector(_MIX_GAIN).flatten())
        self._bias = RelativeBias(weights.vector(_PROFILES))
        ones = torch.ones(self._values.outputs, device=weights.backend.device)
        self._value_norm = Norm(ones, self._eps, self.attention.kv_heads)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.attend([x] * 3, context)

    def attend(self, inputs: Sequence[Tensor], context: ForwardContext) -> Tensor:
        """As `forward`, with an input [T, H] each for the queries, the keys and the values."""
        for_queries, for_keys, for_values = inputs
        ops, batch, cache, own = context.ops, context.batch, context.paged(self), self.attention
        of_keys, of_values = self._convolutions
        keys = of_keys.after(ops.linear(for_keys, self._keys), for_keys, context)
        values = of_values.after(ops.linear(for_values, self._values), for_values, context)
        keys, values = ops.clip(keys, self._key_clip, batch), ops.norm(values, self._value_norm)
        ops.store(keys, values, own, cache, batch)

        widths = (own.heads * width for width in (own.head_dim, own.head_dim, self._profiles))
        queries, gates, mixes = context.split(ops.linear(for_queries, self._queries), *widths)
        sinks = ops.linear(for_queries, self._sinks)
        queries = ops.clip(queries, self._query_clip, batch)
        mixes = ops.clip(mixes, self._mix_clip, batch)
        attended = ops.attend_relative(queries, mixes, sinks, own, self._bias, cache, batch)
        gated = ops.multiply(attended, ops.activate(gates, "sigmoid"))
        return context.all_reduce(ops.linear(gated, self._output))
