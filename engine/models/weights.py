"""Packs a checkpoint's weights for the one decoder, never holding more than one unpacked."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.layers import Attention, Linear, Norm
from headrace.engine.backends.quantized import Weight, concat, dequantize
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.info import ModelInfo
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.decoder import Decoder, Layer, SharedExpert
from headrace.engine.models.expert_weights import load_experts
from headrace.engine.models.lora_targets import Part, Target, every_row, take_rows
from headrace.engine.models.rope import build_rope
from headrace.engine.models.sharding import ShardPlan

D = TypeVar("D", bound=Decoder)

_COMPARED_ROWS = 1024  # at a time, so that a quantized table is never widened whole

# Where checkpoints keep the decoder's body, and its head.
_LAYOUTS = {
    "model.": "lm_head",
    "model.text_model.": "lm_head",
    "model.language_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "": "lm_head",
}


class DecoderWeights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        backend: Backend,
        max_model_len: int | None,
    ) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.backend = backend
        self.shards = ShardPlan(backend)
        self._lora_targets: list[Target] = []
        self._context = config.context_length(max_model_len)
        found = (body for body in _LAYOUTS if f"{body}embed_tokens.weight" in checkpoint)
        self._body = next(found, "model.")
        self._head = _LAYOUTS[self._body]
        self._ropes = {
            sliding: build_rope(
                config.rope_parameters(sliding=sliding),
                config.head_dim,
                self._context,
                backend.device,
            )
            for sliding in (False, True)
        }

    @property
    def has_head(self) -> bool:
        return (
            self.config.values["tie_word_embeddings"] or f"{self._head}.weight" in self.checkpoint
        )

    def describe(self) -> ModelInfo:
        config, stored = self.config, self.checkpoint.config
        attention = 2 * (config.heads + config.kv_heads) * config.head_dim
        outputs = sum(attention + 3 * config.active_mlp_size(i) for i in range(config.layers))
        return ModelInfo(
            folder=self.checkpoint.folder,
            architecture=(stored.get("architectures") or [config.family.architecture])[0],
            model_type=stored["model_type"],
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            context_length=self._context,
            body_parameters=config.hidden_size * outputs,
            attention_width=config.layers * config.heads * config.head_dim,
            eos_token_ids=self.checkpoint.eos_token_ids(),
            sampling_defaults=self.checkpoint.sampling_defaults(),
        )

    def load(self) -> Decoder:
        return self.build(Decoder, self.describe())

    def build(self, kind: Callable[..., D], info: ModelInfo) -> D:
        config = self.config
        if f"{self._body}layers.{config.layers}.input_layernorm.weight" in self.checkpoint:
            raise StartupError(
                f"the weights have more layers than the {config.layers} in config.json"
            )
        # The largest weights go first, while there is the most room to hold one twice.
        tied = self._is_tied()
        embedding = self.backend.pack(self._table(f"{self._body}embed_tokens"), lookup=True)
        head = embedding if tied else self.shards.head(self._table(self._head))
        layers = [self._layer(index) for index in range(config.layers)]
        norm = self._norm("norm")
        norm = replace(norm, weight=norm.weight / config.multiplier("logits_scaling"))
        model = kind(info, self.backend, embedding, layers, norm, head, config.embedding_scale)
        model.lora_targets = self._lora_targets
        return model

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        """One linear from those named, which share their input."""
        weights = [self._matrix(name, size, inputs) for name, size in outputs.items()]
        packed = self.backend.pack(concat(weights), self._bias(outputs))
        self._lora_targets.append(Target(packed, self._parts(inputs, outputs)))
        return self.shards.joined(next(iter(outputs)), packed)

    def _layer(self, index: int) -> Layer:
        config, layer, at = self.config, self._attention_half(index), f"layers.{index}"
        if not config.has_experts(index):
            gate_up, down = self._mlp(f"{at}.mlp", config.mlp_size)
            return replace(layer, gate_up=gate_up, down=down)
        if inner := config.shared_expert_size:
            gate = self.linear(config.hidden_size, {f"{at}.mlp.shared_expert_gate": 1})
            shared = SharedExpert(*self._mlp(f"{at}.mlp.shared_expert", inner), gate)
            layer = replace(layer, shared_expert=shared)
        experts = load_experts(self.checkpoint, config, self.backend, self._body + at)
        return replace(layer, experts=experts)

    def _attention_half(self, index: int) -> Layer:
        config, family, at = self.config, self.config.family, f"layers.{index}"
        hidden, window = config.hidden_size, config.window(index)
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {"q": queries, "k": keys, "v": keys}
        parts = {"qkv": sum(parts.values())} if family.fused else parts
        query_norm, key_norm = [
            self._norm(f"{at}.self_attn.{part}_norm", config.head_dim)
            if family.head_norms
            else None
            for part in "qk"
        ]
        own = self.shards.attention(
            f"{at}.self_attn", config.heads, config.kv_heads, config.head_dim
        )
        shape = (*own, config.head_dim, config.attention_scale)
        rope = self._ropes[window > 0] if family.rotates(config.values, index) else None
        layer = Layer(
            self._norm(f"{at}.input_layernorm"),
            self.linear(hidden, {f"{at}.self_attn.{part}_proj": n for part, n in parts.items()}),
            Attention(*shape, rope, window, query_norm, key_norm, self._sinks(at)),
            self.linear(queries, {f"{at}.self_attn.o_proj": hidden}),
            self._norm(f"{at}.{family.mlp_norm}"),
        )
        if family.branch_norms:
            first, second = (self._norm(f"{at}.{name}") for name in family.branch_norms)
            layer = replace(layer, attention_out_norm=first, mlp_out_norm=second)
        return layer

    def _mlp(self, at: str, inner: int) -> tuple[Linear, Linear]:
        gate_up = self._gate_up(at, inner)
        return gate_up, self.linear(inner, {f"{at}.down_proj": self.config.hidden_size})

    def _sinks(self, at: str) -> Tensor | None:
        if not self.config.family.learned_sinks:
            return None
        sinks = self.checkpoint.weight(f"{self._body}{at}.self_attn.sinks", self.config.heads)
        sinks = sinks[self.shards.shard.heads(len(sinks))]
        return sinks.to(self.backend.device, torch.float32, copy=True)

    def _gate_up(self, at: str, inner: int) -> Linear:
        """Also plans the cut of the `down_proj` that follows."""
        config, own = self.config, self.shards.mlp(at, inner)
        parts = {"gate_up": 2} if config.family.fused else {"gate": 1, "up": 1}
        outputs = {f"{at}.{part}_proj": count * inner for part, count in parts.items()}
        gate, up = (
            half
            for name, size in outputs.items()
            for half in self._matrix(name, size, config.hidden_size).split(own)
        )
        assert config.activation is not None
        packed = self.backend.pack_gated(gate, up, config.activation, self._bias(outputs))
        stored = self._parts(config.hidden_size, outputs)
        halves = [take_rows(stored, rows)[0] for rows in every_row(2 * own).chunk(2)]
        self._lora_targets.append(Target(packed, halves, gated=True))
        return packed

    def _parts(self, inputs: int, outputs: dict[str, int]) -> list[Part]:
        """This rank's share of each of these modules, for an adapter to follow."""
        parts = []
        for name, size in outputs.items():
            cut, rows = self.shards.cut(name), every_row(size)
            rows = torch.cat([rows[run] for run in cut.rows]) if cut.rows else rows
            parts.append(Part(name, (size, inputs), rows, cut.columns or slice(None)))
        return parts

    def _norm(self, name: str, size: int | None = None) -> Norm:
        weight = self._weight(name, size or self.config.hidden_size)
        weight = weight.to(self.backend.device, torch.float32) + self.config.family.norm_offset
        return Norm(weight, self.config.norm_eps)

    def _weight(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.weight(f"{self._body}{name}.weight", *shape)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        whole = self.checkpoint.matrix(f"{self._body}{name}.weight", outputs, inputs)
        return self.shards.cut(name).of(whole)

    def _bias(self, outputs: dict[str, int]) -> Tensor | None:
        stored = {name: f"{self._body}{name}.bias" for name in outputs}
        if not any(name in self.checkpoint for name in stored.values()):
            return None
        whole = {name: self.checkpoint.weight(stored[name], size) for name, size in outputs.items()}
        return torch.cat([self.shards.bias(name, bias) for name, bias in whole.items()])

    def _table(self, name: str) -> Weight:
        return self.checkpoint.matrix(
            f"{name}.weight", self.config.vocab_size, self.config.hidden_size
        )

    def _is_tied(self) -> bool:
        """As in transformers, a stored head that differs from the embedding outweighs the flag."""
        if not self.config.values["tie_word_embeddings"]:
            return False
        if f"{self._head}.weight" not in self.checkpoint:
            return True
        head, table = self._table(self._head), self._table(f"{self._body}embed_tokens")
        slices = zip(head.split(_COMPARED_ROWS), table.split(_COMPARED_ROWS), strict=True)
        return all(torch.equal(dequantize(a), dequantize(b)) for a, b in slices)
