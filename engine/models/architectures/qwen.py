"""Qwen2 and Qwen3: dense, with experts, and as the text of their vision models."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights


class GatedSharedExpert(MLP):
    """An expert that every token takes, weighted by a sigmoid of its own."""

    def __init__(self, config: ModelConfig) -> None:
        gate, up, down = (f"shared_expert.{part}_proj" for part in ("gate", "up", "down"))
        width = config.size("shared_expert_intermediate_size")
        super().__init__(config, "", width, inputs=(gate, up), output=down)
        self.parameters = {**self.parameters, "shared_expert_gate": Matrix(1, config.hidden_size)}

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self._gate = weights.linear("shared_expert_gate")

    def partial_sum(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        gate = ops.activate(ops.linear(x, self._gate), "sigmoid")
        return ops.multiply(super().partial_sum(x, context), gate)


def dense(config: ModelConfig, layer: int) -> Block:
    return MLP(config)


def sparse(
    config: ModelConfig, layer: int, *, shared: bool = False, renormalize: bool | None = None
) -> Block:
    """Experts, in the layers that the configuration leaves to them."""
    is_dense = layer in config.get("mlp_only_layers", ())
    if is_dense or (layer + 1) % config.get("decoder_sparse_step", 1):
        return MLP(config)
    routing = Routing.softmax(config, renormalize=renormalize or bool(config["norm_topk_prob"]))
    expert = GatedSharedExpert(config) if shared else None
    return Experts(config, routing, config.size("moe_intermediate_size"), shared=expert)


def _late_window(config: ModelConfig, layer: int) -> int:
    return config.window(layer, slides=layer >= config["max_window_layers"])


def _early_window(config: ModelConfig, layer: int) -> int:
    return config.window(layer, slides=layer % 2 == 0 and layer < config["max_window_layers"])


def _build(
    config: ModelConfig,
    *,
    mlp: Callable[[ModelConfig, int], Block] = dense,
    window: Callable[[ModelConfig, int], int] = _late_window,
    head_norms: tuple[str, str] | None = None,
) -> DecoderPlan:
    def layer(index: int) -> list[Block]:
        size = window(config, index) if config.get("use_sliding_window") else 0
        attention = SelfAttention(config, window=size, head_norms=head_norms)
        return pre_norm_layer(config, attention, mlp(config, index))

    return DecoderPlan(config, [layer(index) for index in range(config.layers)])


_build_qwen3 = partial(_build, head_norms=("q_norm", "k_norm"))

GGUF_NAMES: TensorNames = {
    **USUAL_NAMES,
    **{f"layers.mlp.shared_expert.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")},
    "layers.mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def read_gguf_experts(meta: Metadata, config: GgufConfig) -> None:
    config["moe_intermediate_size"] = meta.size("expert_feed_forward_length")
    config["norm_topk_prob"] = meta.get("expert_weights_norm", meta.architecture != "qwen2moe")
    if meta.has_tensor("blk.0.ffn_up_shexp.weight"):
        shared = meta.size("expert_shared_feed_forward_length", config["intermediate_size"])
        config["shared_expert_intermediate_size"] = shared


_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MOE = _QWEN | {"hidden_size": 2048, "num_hidden_layers": 24, "norm_topk_prob": False}
_SIXTY_EXPERTS = {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_local_experts": 60,
    "num_experts_per_tok": 4,
}
_QWEN2_VL = _QWEN | {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_window_layers": 80,
    "rope_theta": 1e6,
}
_QWEN3_VL = {"max_position_embeddings": 128000, "rope_theta": 5e5}

ARCHITECTURES = [
    Architecture(
        "qwen2",
        "Qwen2ForCausalLM",
        _build,
        _QWEN,
        [GgufTranslation(name, GGUF_NAMES) for name in ("qwen2", "qwen2vl")],
    ),
    Architecture(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        partial(_build, mlp=partial(sparse, shared=True), window=_early_window),
        _MOE | _SIXTY_EXPERTS | {"shared_expert_intermediate_size": 5632},
        [GgufTranslation("qwen2moe", GGUF_NAMES, read_gguf_experts)],
    ),
    Architecture(
        "qwen3",
        "Qwen3ForCausalLM",
        _build_qwen3,
        _QWEN | {"head_dim": 128},
        [GgufTranslation(name, GGUF_NAMES) for name in ("qwen3", "qwen3vl")],
    ),
    Architecture(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        partial(_build_qwen3, mlp=sparse, window=lambda config, _: config.get("sliding_window", 0)),
        {
            **_MOE,
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "moe_intermediate_size": 768,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
        },
        [
            GgufTranslation(name, GGUF_NAMES, read_gguf_experts)
            for name in ("qwen3moe", "qwen3vlmoe")
        ],
    ),
    Architecture("qwen2_vl_text", "Qwen2VLForConditionalGeneration", _build, _QWEN2_VL),
    Architecture("qwen2_5_vl_text", "Qwen2_5_VLForConditionalGeneration", _build, _QWEN2_VL),
    Architecture(
        "qwen3_vl_text",
        "Qwen3VLForConditionalGeneration",
        partial(_build_qwen3, window=lambda *_: 0),
        _QWEN | _QWEN3_VL | {"head_dim": 128},
    ),
    Architecture(
        "qwen3_vl_moe_text",
        "Qwen3VLMoeForConditionalGeneration",
        partial(_build_qwen3, mlp=partial(sparse, renormalize=True), window=lambda *_: 0),
        _MOE | _SIXTY_EXPERTS | _QWEN3_VL | {"tie_word_embeddings": True},
    ),
    *(Wrapper(name, f"{name}_text", either_ties=True) for name in ("qwen2_vl", "qwen2_5_vl")),
    *(Wrapper(name, f"{name}_text") for name in ("qwen3_vl", "qwen3_vl_moe")),
]
