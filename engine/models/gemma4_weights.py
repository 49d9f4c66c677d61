"""Packs a Gemma 4 checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from headrace.engine.backends.base import Attention, Expert, Norm, Router
from headrace.engine.backends.quantized import Fp8Weight, IntegerWeight, Scales, Weight, dequantize
from headrace.engine.models.decoder import Layer
from headrace.engine.models.gemma4 import (
    Additions,
    Gemma4,
    HeadShape,
    InputBranch,
    LayerInputs,
    Mixture,
)
from headrace.engine.models.lora_targets import Target
from headrace.engine.models.rope import build_rope
from headrace.engine.models.weights import DecoderWeights

_LEAST_WEIGHT = 1e-5  # of a norm, where the router must divide by it


class Gemma4Weights(DecoderWeights):
    def load(self) -> Gemma4:
        kind = partial(
            Gemma4,
            layer_inputs=self._layer_inputs(),
            additions=[self._additions(index) for index in range(self.config.layers)],
            logit_cap=self.config.values.get("final_logit_softcapping"),
        )
        return self.build(kind, self.describe())

    def _layer(self, index: int) -> Layer:
        config, at, source = self.config, f"layers.{index}", self._source(index)
        hidden, window, (kv_heads, size) = (
            config.hidden_size,
            config.window(index),
            self._heads(index),
        )
        parts = {"q": config.heads * size}
        if source == index:
            keys_are_values = config.values.get("attention_k_eq_v") and not window
            parts |= dict.fromkeys("k" if keys_are_values else "kv", kv_heads * size)
        stated = config.rope_parameters(sliding=window > 0)
        rope = build_rope(stated, size, self._context, self.backend.device)
        query_norm = self._norm(f"{at}.self_attn.q_norm", size)
        key_norm = self._norm(f"layers.{source}.self_attn.k_norm", size)
        doubled = source < index and config.values.get("use_double_wide_mlp")
        inner = config.mlp_size * (2 if doubled else 1)
        own = self.shards.attention(f"{at}.self_attn", config.heads, kv_heads, size)
        return Layer(
            self._norm(f"{at}.input_layernorm"),
            self.linear(hidden, {f"{at}.self_attn.{part}_proj": n for part, n in parts.items()}),
            Attention(*own, size, 1.0, rope, window, query_norm, key_norm),
            self.linear(parts["q"], {f"{at}.self_attn.o_proj": hidden}),
            self._norm(f"{at}.pre_feedforward_layernorm"),
            self._gate_up(f"{at}.mlp", inner),
            self.linear(inner, {f"{at}.mlp.down_proj": hidden}),
            self._norm(f"{at}.post_attention_layernorm"),
            self._norm(f"{at}.post_feedforward_layernorm"),
        )

    def _heads(self, index: int) -> HeadShape:
        config, values = self.config, self.config.values
        kv_heads, size = config.kv_heads, config.head_dim
        if (listed := values.get("per_layer_config")) is not None:
            own = {int(key): each for key, each in listed.items()}.get(index, {})
            return own.get("num_key_value_heads", kv_heads), own.get("head_dim", size)
        if config.window(index):
            return kv_heads, size
        if values.get("attention_k_eq_v"):
            kv_heads = values.get("num_global_key_value_heads") or kv_heads
        return kv_heads, config.size("global_head_dim")

    def _source(self, index: int) -> int:
        """The last layers use the keys and values of the last of their kind that has any."""
        config = self.config
        owners = range(config.layers - (config.values.get("num_kv_shared_layers") or 0))
        alike = [i for i in owners if i <= index and config.window(i) == config.window(index)]
        if not alike:
            raise ValueError(f"num_kv_shared_layers leaves layer {index} no keys to share")
        return alike[-1]

    def _additions(self, index: int) -> Additions:
        at = f"layers.{index}"
        return Additions(
            self._source(index),
            self._plain_norm(self._heads(index)[1]),
            self._mixture(at) if self.config.values.get("enable_moe_block") else None,
            self._input_branch(at) if self._input_size else None,
            float(self.checkpoint.weight(f"{self._body}{at}.layer_scalar", 1)),
        )

    @property
    def _input_size(self) -> int:
        return self.config.values["hidden_size_per_layer_input"] or 0

    def _layer_inputs(self) -> LayerInputs | None:
        config, width = self.config, self.config.layers * self._input_size
        if not width:
            return None
        table = self._matrix("embed_tokens_per_layer", config.vocab_size, width)
        return LayerInputs(
            self.backend.pack(table, lookup=True),
            self.linear(config.hidden_size, {"per_layer_model_projection": width}),
            self._norm("per_layer_projection_norm", self._input_size),
        )

    def _input_branch(self, at: str) -> InputBranch:
        hidden, size, activation = self.config.hidden_size, self._input_size, self.config.activation
        assert activation is not None
        gate = dequantize(self._matrix(f"{at}.per_layer_input_gate", size, hidden))
        bias = torch.cat(
            [torch.zeros(size), torch.ones(size)]
        )  # so `up` is 1, and the gate is left
        packed = self.backend.pack_gated(gate, torch.zeros_like(gate), activation, bias)
        halves = self._parts(hidden, {f"{at}.per_layer_input_gate": size, "(no module)": size})
        self._lora_targets.append(Target(packed, halves, gated=True))
        return InputBranch(
            packed,
            self.linear(size, {f"{at}.per_layer_projection": hidden}),
            self._norm(f"{at}.post_per_layer_input_norm"),
        )

    def _mixture(self, at: str) -> Mixture:
        """The router and the experts norm one input with two weights, which each takes in."""
        config, hidden, dtype = self.config, self.config.hidden_size, self.backend.dtype
        count, inner = config.size("num_experts"), config.size("moe_intermediate_size")
        if (chosen := config.size("top_k_experts")) > count:
            raise ValueError(f"top_k_experts is more than the {count} experts")

        def stored(name: str, *shape: int) -> Tensor:
            return self.checkpoint.weight(f"{self._body}{at}.{name}", *shape)

        @cache
        def stack(name: str, *shape: int) -> Sequence[Weight]:
            return self.checkpoint.matrices(f"{self._body}{at}.experts.{name}", count, *shape)

        def expert(number: int, scale: Tensor) -> Expert:
            name = f"{at}.experts.{number}"
            if stacked in self.checkpoint:
                gate, up = stack("gate_up_proj", 2 * inner, hidden)[number].split(inner)
                return Expert(gate, up, _scaled(stack("down_proj", hidden, inner)[number], scale))
            gate, up = (self._matrix(f"{name}.{p}_proj", inner, hidden) for p in ("gate", "up"))
            return Expert(
                gate, up, _scaled(self._matrix(f"{name}.down_proj", hidden, inner), scale)
            )

        def folded(gate_up: Tensor, down: Tensor, scale: Tensor) -> Expert:
            gate, up = (gate_up * inputs).to(dtype).chunk(2)
            return Expert(gate, up, (down.float() * scale).to(dtype))

        routing = stored("router.scale", hidden).float() * hidden**-0.5
        inputs = stored("pre_feedforward_layernorm_2.weight", hidden).float()
        scales, norm = stored("router.per_expert_scale", count), self._plain_norm(hidden)
        stacked = f"{self._body}{at}.experts.gate_up_proj"
        if stacked in self.checkpoint and stacked not in self.checkpoint.quantized:
            gate_ups = stored("experts.gate_up_proj", count, 2 * inner, hidden)
            downs = stored("experts.down_proj", count, hidden, inner)
            experts = [folded(*each) for each in zip(gate_ups, downs, scales, strict=True)]
        else:  # quantized experts cannot take it in, so the norm has it and the router undoes it
            inputs = inputs.abs().clamp(min=_LEAST_WEIGHT).copysign(inputs)
            norm, routing = Norm(inputs.to(self.backend.device), norm.eps), routing / inputs
            experts = [expert(number, scale) for number, scale in enumerate(scales)]
        router = Router(stored("router.proj.weight", count, hidden) * routing, None, chosen, True)
        assert config.activation is not None
        return Mixture(
            norm,
            self.backend.pack_experts(router, experts, config.activation),
            self._norm(f"{at}.post_feedforward_layernorm_2"),
            self._norm(f"{at}.post_feedforward_layernorm_1"),
        )

    def _plain_norm(self, size: int) -> Norm:
        return Norm(torch.ones(size, device=self.backend.device), self.config.norm_eps)


def _scaled(weight: Weight, factor: Tensor) -> Weight:
    """A quantized weight stays packed."""

    def times(scales: Scales) -> Scales:
        return replace(scales, values=scales.values.float() * factor)

    if isinstance(weight, IntegerWeight):
        return replace(weight, scales=times(weight.scales), mins=weight.mins and times(weight.mins))
    if isinstance(weight, Fp8Weight):
        return replace(weight, scales=times(weight.scales))
    return dequantize(weight).float() * factor
