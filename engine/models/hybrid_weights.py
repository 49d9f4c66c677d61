"""Packs Qwen3.5 and Qwen3-Next: gated delta layers, and now and then a gated attention layer."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends.layers import CONVOLUTION_TAPS, Attention, GatedDelta, Linear, Norm
from headrace.engine.backends.quantized import concat
from headrace.engine.info import ModelInfo
from headrace.engine.models.decoder import Layer
from headrace.engine.models.lora_targets import Target, take_rows
from headrace.engine.models.weights import DecoderWeights


class HybridWeights(DecoderWeights):
    def describe(self) -> ModelInfo:
        config, info = self.config, super().describe()
        key_heads, heads, key_dim, value_dim = self._delta_sizes()
        recurrent = sum(map(config.is_recurrent, range(config.layers)))
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        delta = 2 * key_heads * key_dim + 3 * heads * value_dim + 2 * heads
        # Beside a decoder of attention layers with no gate.
        outputs = recurrent * (delta - 2 * (queries + keys)) + (config.layers - recurrent) * queries
        return replace(
            info,
            body_parameters=info.body_parameters + config.hidden_size * outputs,
            attention_width=(config.layers - recurrent) * queries,
        )

    def _attention_half(self, index: int) -> Layer:
        at = f"layers.{index}"
        norms = self._norm(f"{at}.input_layernorm"), self._norm(f"{at}.post_attention_layernorm")
        if self.config.is_recurrent(index):
            return self._delta_layer(f"{at}.linear_attn", *norms)
        return self._gated_attention(f"{at}.self_attn", *norms)

    def _gated_attention(self, at: str, input_norm: Norm, mlp_norm: Norm) -> Layer:
        config, size = self.config, self.config.head_dim
        queries, keys = config.heads * size, config.kv_heads * size
        stored = {f"{at}.q_proj": 2 * queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        heads, kv_heads = self.shards.attention(at, config.heads, config.kv_heads, size, gated=True)
        query_rows, gate_rows = _by_part(heads, [size, size])
        qkv_rows = torch.cat([query_rows, 2 * heads * size + torch.arange(2 * kv_heads * size)])
        query_norm, key_norm = (self._norm(f"{at}.{part}_norm", size) for part in "qk")
        shape = (heads, kv_heads, size, config.attention_scale)
        return Layer(
            input_norm,
            self._rows_of(stored, qkv_rows),
            Attention(*shape, self._ropes[False], 0, query_norm, key_norm),
            self.linear(queries, {f"{at}.o_proj": config.hidden_size}),
            mlp_norm,
            attention_gate=self._rows_of({f"{at}.q_proj": 2 * queries}, gate_rows),
        )

    def _delta_layer(self, at: str, input_norm: Norm, mlp_norm: Norm) -> Layer:
        key_heads, heads, key_dim, value_dim = sizes = self._delta_sizes()
        channels = 2 * key_heads * key_dim + heads * value_dim

        def stored(name: str, *shape: int) -> Tensor:
            whole = self.checkpoint.weight(f"{self._body}{at}.{name}", *shape)
            weight = self.shards.cut(f"{at}.{name}").rows_of(whole)
            return weight.to(self.backend.device, torch.float32, copy=True)

        delta = GatedDelta(
            *self.shards.delta(at, *sizes),
            key_dim,
            value_dim,
            stored("conv1d.weight", channels, 1, CONVOLUTION_TAPS)[:, 0].T.contiguous(),
            stored("A_log", heads).exp(),
            stored("dt_bias", heads),
            Norm(stored("norm.weight", value_dim), self.config.norm_eps),  # the one with no offset
        )
        out = self.linear(heads * value_dim, {f"{at}.out_proj": self.config.hidden_size})
        return Layer(input_norm, self._delta_inputs(at, delta), delta, out, mlp_norm)

    def _delta_inputs(self, at: str, delta: GatedDelta) -> Linear:
        """`delta` is this rank's share, and the stored sizes are those of all ranks."""
        ranks = self.shards.shard.size
        heads, channels, outputs = (
            ranks * n for n in (delta.value_heads, delta.channels, delta.outputs)
        )
        if f"{self._body}{at}.in_proj_qkvz.weight" not in self.checkpoint:
            parts = {"qkv": channels, "z": outputs, "b": heads, "a": heads}
            named = {f"{at}.in_proj_{part}": size for part, size in parts.items()}
            return self.linear(self.config.hidden_size, named)
        group = delta.value_heads // delta.key_heads  # Qwen3-Next stores them key head by key head
        qkvz = _by_part(delta.key_heads, [delta.key_dim] * 2 + [group * delta.value_dim] * 2)
        ba = _by_part(delta.key_heads, [group, group])
        rows = torch.cat([*qkvz, delta.channels + delta.outputs + torch.cat(ba)])
        stored = {f"{at}.in_proj_qkvz": channels + outputs, f"{at}.in_proj_ba": 2 * heads}
        return self._rows_of(stored, rows)

    def _rows_of(self, outputs: dict[str, int], rows: Tensor) -> Linear:
        """As `linear`, but with only these of its outputs, in this order."""
        hidden, bias = self.config.hidden_size, self._bias(outputs)
        weight = concat([self._matrix(name, size, hidden) for name, size in outputs.items()])
        packed = self.backend.pack(weight[rows], None if bias is None else bias[rows])
        self._lora_targets.append(Target(packed, take_rows(self._parts(hidden, outputs), rows)))
        return packed

    def _delta_sizes(self) -> tuple[int, int, int, int]:
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, heads, key_dim, value_dim = (self.config.size(f"linear_{n}") for n in names)
        if heads % key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        return key_heads, heads, key_dim, value_dim


def _by_part(heads: int, sizes: list[int]) -> list[Tensor]:
    """The rows of each part, in a weight that has all of one head's parts and then the next's."""
    rows = torch.arange(heads * sum(sizes)).view(heads, -1)
    return [part.flatten() for part in torch.split(rows, sizes, dim=1)]
