"""Gemma 4: Gemma 3 with heads whose size differs by layer, and what its variants add to that."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from headrace.engine.backends.layers import Norm
from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.architectures import gemma3
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.embedding import Embedding, Head
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from headrace.engine.models.blocks.residual import Chain, Residual, Sum
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.media.gemma4 import GEMMA4_VISION
from headrace.engine.models.parameters import Vector
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights


class Gemma4Attention(SelfAttention):
    """Values are normed, and in some layers come from the keys' projection.

    With an `owner`, it has no keys and values, and attends to those of that earlier layer.
    """

    def __init__(self, config: ModelConfig, layer: int, owner: SelfAttention | None) -> None:
        window, (kv_heads, size) = _window(config, layer), _head_shape(config, layer)
        super().__init__(
            config,
            window=window,
            scale=1.0,
            kv_heads=kv_heads,
            head_dim=size,
            head_norms=("q_norm", "k_norm"),
        )
        if window and config.get("two_way_windows"):  # set by the image encoder
            self.attention = replace(self.attention, two_way=True)
        self._owner = owner
        if owner:
            self.inputs, self.cache_spec = ["q_proj"], None
            self.unused = ("k_proj", "v_proj")
            del self.parameters["k_proj"], self.parameters["k_norm.weight"]
        elif config.get("attention_k_eq_v") and not window:
            self.inputs = ["q_proj", "k_proj"]
        if "v_proj" not in self.inputs:
            del self.parameters["v_proj"]

    def load_inputs(self, weights: Weights) -> None:
        super().load_inputs(weights)
        own = self.attention
        ones = torch.ones(own.kv_heads * own.head_dim, device=weights.backend.device)
        self._value_norm = Norm(ones, self._eps, own.kv_heads)

    def project(self, x: Tensor, context: ForwardContext) -> list[Tensor]:
        own, projected = self.attention, context.ops.linear(x, self.qkv)
        widths = [own.kv_heads * own.head_dim] * (len(self.inputs) - 1)
        queries, *others = context.split(projected, own.heads * own.head_dim, *widths)
        return [queries, others[0], context.ops.norm(others[-1], self._value_norm)]

    def attend(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self._owner is None:
            return super().attend(x, context)
        ops, cache = context.ops, context.paged(self._owner)
        return ops.attend(ops.linear(x, self.qkv), self.attention, cache, context.batch)


class Gemma4Experts(Experts):
    """It takes the residual stream, which the router and the experts each norm in their own way."""

    def __init__(self, config: ModelConfig) -> None:
        routing = Routing(config.size("num_experts"), config.size("top_k_experts"))
        width = config.size("moe_intermediate_size")
        super().__init__(config, routing, width, "", router="router.proj")
        self.parameters["router.scale"] = Vector((config.hidden_size,))
        self.parameters["router.per_expert_scale"] = Vector((routing.experts,))
        self._norm = RMSNorm(config, "pre_feedforward_layernorm_2")
        self.children = [self._norm]

    def load(self, weights: Weights) -> None:
        super().load(weights)
        scale = weights.vector("router.scale")
        self._router_norm = Norm(scale * len(scale) ** -0.5, self._norm.eps)

    def load_scales(self, weights: Weights) -> Tensor:
        return weights.vector("router.per_expert_scale")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        routes = ops.route(ops.norm(x, self._router_norm), self.router)
        mixed = ops.mix_experts(self._norm.forward(x, context), routes, self.experts)
        return context.all_reduce(mixed)


class LayerScale(Block):
    """Multiplies the residual stream by a learned number."""

    def __init__(self) -> None:
        self.parameters = {"layer_scalar": Vector((1,))}

    def load(self, weights: Weights) -> None:
        self._factor = float(weights.vector("layer_scalar"))

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.scale(x, self._factor)


def _window(config: ModelConfig, layer: int) -> int:
    return gemma3.window(config, layer) if layer + 1 < config.layers else 0


def _head_shape(config: ModelConfig, layer: int) -> tuple[int, int]:
    """The number of the layer's KV heads, and their size."""
    kv_heads, size = config.kv_heads, config.head_dim
    if (listed := config.get("per_layer_config")) is not None:
        own = {int(key): each for key, each in listed.items()}.get(layer, {})
        return own.get("num_key_value_heads", kv_heads), own.get("head_dim", size)
    if _window(config, layer):
        return kv_heads, size
    if config.get("attention_k_eq_v"):
        kv_heads = config.get("num_global_key_value_heads", kv_heads)
    return kv_heads, config.size("global_head_dim")


def build(config: ModelConfig, lent: Mapping[int, SelfAttention] | None = None) -> DecoderPlan:
    """`lent` has layers of another model whose keys it may share, by its own windows."""
    scale, size = config.hidden_size**0.5, config.get("hidden_size_per_layer_input", 0)
    embedding = PerLayerEmbedding(config, size, scale) if size else Embedding(config, scale=scale)
    first_sharing = config.layers - config.get("num_kv_shared_layers", 0)
    owners = dict(lent or {})  # by window: the last layer that has keys of its own

    def norm(name: str) -> Block:
        return RMSNorm(config, name)

    def layer(index: int) -> list[Block]:
        shares, window = index >= first_sharing, _window(config, index)
        if shares and window not in owners:
            raise ValueError(f"num_kv_shared_layers leaves layer {index} no keys to share")
        attention = Gemma4Attention(config, index, owners[window] if shares else None)
        if not shares:
            owners[window] = attention

        width = config.size("intermediate_size")
        width *= 2 if shares and config.get("use_double_wide_mlp") else 1
        mlp: Block = Chain(norm("pre_feedforward_layernorm"), MLP(config, width=width))
        if config.get("enable_moe_block"):
            mlp = Sum(
                Chain(mlp, norm("post_feedforward_layernorm_1")),
                Chain(Gemma4Experts(config), norm("post_feedforward_layernorm_2")),
            )
        blocks: list[Block] = [
            Residual(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Residual(mlp, norm("post_feedforward_layernorm")),
        ]
        if isinstance(embedding, PerLayerEmbedding):
            own = PerLayerInput(config, embedding, index)
            blocks.append(Residual(own, norm("post_per_layer_input_norm")))
        return [*blocks, LayerScale()]

    layers = [layer(index) for index in range(config.layers)]
    head = Head(config, config.get("final_logit_softcapping"))
    return DecoderPlan(config, layers, embedding=embedding, head=head)


GGUF_NAMES: TensorNames = {
    **gemma3.GGUF_NAMES,
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "layers.layer_scalar": "layer_output_scale.weight",
    "layers.per_layer_input_gate": "inp_gate",
    "layers.per_layer_projection": "proj",
    "layers.post_per_layer_input_norm": "post_norm",
    "layers.router.proj": "ffn_gate_inp",
    "layers.router.scale": "ffn_gate_inp.scale",
    "layers.router.per_expert_scale": "ffn_down_exps.scale",
    "layers.pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"layers.post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in "12"},
    **{f"layers.experts.{{}}.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
}


def read_gguf(meta: Metadata, config: GgufConfig) -> None:
    layers, full_size = config["num_hidden_layers"], config["head_dim"]
    factors = config["rope_parameters"].get("long_factor") or [1]  # 1e30 where it stands still
    config["rope_parameters"] = {
        "rope_type": "proportional",
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "partial_rotary_factor": factors.count(1) / len(factors),
        "factor": 1.0,
    }
    gemma3.read_gguf_windows(meta, config)
    kv_heads = meta.by_layer("attention.head_count_kv", layers)
    widths = meta.by_layer("feed_forward_length", layers)
    full = [i for i, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    values = (f"blk.{layer}.attn_{part}.weight" for layer in full for part in ("v", "qkv"))
    config |= {
        "head_dim": meta.size("attention.key_length_swa"),
        "per_layer_config": {
            str(layer): {"head_dim": full_size, "num_key_value_heads": kv_heads[layer]}
            for layer in full
        },
        "attention_k_eq_v": not any(map(meta.has_tensor, values)),
        "num_kv_shared_layers": meta.size("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": meta.size("embedding_length_per_layer_input", 0, least=0),
        "final_logit_softcapping": meta.get("final_logit_softcapping", 0) or None,
    }
    if not config["hidden_size_per_layer_input"]:  # no key says so, but all the larger ones do
        config["use_bidirectional_attention"] = "vision"
    if "num_local_experts" in config:
        config["enable_moe_block"] = True
        config["num_experts"] = config.pop("num_local_experts")
        config["top_k_experts"] = config.pop("num_experts_per_tok")
        config["moe_intermediate_size"] = meta.size("expert_feed_forward_length")


DEFAULTS = {
    **gemma3.DEFAULTS,
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    },
}
_GGUF = GgufTranslation(
    "gemma4",
    GGUF_NAMES,
    read_gguf,
    rope_theta=1e6,
    varies_by_layer=True,
    unused=("attn_k", "attn_v", "attn_k_norm"),  # some files keep them in layers that share
)

ARCHITECTURES = [
    Architecture("gemma4_text", "Gemma4ForCausalLM", build, DEFAULTS, [_GGUF]),
    Wrapper("gemma4", "gemma4_text", vision=GEMMA4_VISION),
]
