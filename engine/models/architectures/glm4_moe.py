"""GLM-4.5 to GLM-4.7: DeepSeek's experts, with ordinary attention in which half a head turns."""

from headrace.engine.checkpoints.gguf.translation import GgufConfig, GgufTranslation, Metadata
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.architectures import deepseek
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan


def layer(config: ModelConfig, index: int) -> list[Block]:
    head_norms = ("q_norm", "k_norm") if config.get("use_qk_norm") else None
    attention = SelfAttention(config, head_norms=head_norms)
    return pre_norm_layer(config, attention, deepseek.feed_forward(config, index))


def _build(config: ModelConfig) -> DecoderPlan:
    return DecoderPlan(config, [layer(config, index) for index in range(config.layers)])


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    deepseek.read_gguf_experts(meta, config)
    config["use_qk_norm"] = meta.has_tensor("blk.0.attn_q_norm.weight")


ARCHITECTURES = [
    Architecture(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        _build,
        {
            "vocab_size": 151552,
            "intermediate_size": 10944,
            "num_hidden_layers": 46,
            "num_attention_heads": 96,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 128,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
        },
        [GgufTranslation("glm4moe", USUAL_NAMES, _read_gguf)],
    )
]
