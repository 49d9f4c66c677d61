"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and many small experts beside a shared one."""

from headrace.engine.checkpoints.gguf.translation import GgufConfig, GgufTranslation, Metadata
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.latent_attention import LatentAttention
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import SIGMOID_GATING, USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan

_V3_SIZES = (61, 256)  # its layers and experts


def feed_forward(config: ModelConfig, layer: int) -> Block:
    """The first layers are dense."""
    config.require("moe_layer_freq", 1)
    types = config.get("mlp_layer_types")
    if types[layer] == "dense" if types else layer < config.get("first_k_dense_replace", 0):
        return MLP(config)
    width, count = config.size("moe_intermediate_size"), config.get("n_shared_experts", 0)
    shared = MLP(config, "shared_experts", count * width) if count else None
    return Experts(config, Routing.grouped_sigmoid(config), width, shared=shared)


def layer(config: ModelConfig, index: int) -> list[Block]:
    attention = LatentAttention(config, by_head=config.get("kv_b_by_head", False))
    return pre_norm_layer(config, attention, feed_forward(config, index))


def _build(config: ModelConfig) -> DecoderPlan:
    return DecoderPlan(config, [layer(config, index) for index in range(config.layers)])


def read_gguf_experts(meta: Metadata, config: GgufConfig) -> None:
    """Early files name neither the sigmoid, which its bias gives away, nor DeepSeek-V3's groups."""
    has_bias = any(
        meta.has_tensor(f"blk.{i}.exp_probs_b.bias") for i in range(config["num_hidden_layers"])
    )
    if meta.get("expert_gating_func", SIGMOID_GATING if has_bias else None) != SIGMOID_GATING:
        raise meta.unusable("expert_gating_func")
    is_v3 = (config["num_hidden_layers"], meta.size("expert_count")) == _V3_SIZES
    groups, chosen = (_DEEPSEEK["n_group"], _DEEPSEEK["topk_group"]) if is_v3 else (1, 1)
    if stated := meta.size("expert_group_count", 0, least=0):
        groups = chosen = stated
    config |= {
        "n_routed_experts": meta.size("expert_count"),
        "n_shared_experts": meta.size("expert_shared_count", 0, least=0),
        "moe_intermediate_size": meta.size("expert_feed_forward_length"),
        "first_k_dense_replace": meta.size("leading_dense_block_count", 0, least=0),
        "routed_scaling_factor": meta.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": meta.get("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": meta.size("expert_group_used_count", 0, least=0) or chosen,
    }


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    """Earlier files keep `kv_b_proj` whole, and state the sizes of the expanded heads."""
    read_gguf_experts(meta, config)
    rope = meta.size("rope.dimension_count")
    by_head = meta.size("attention.key_length_mla", 0, least=0) > 0
    suffix = "_mla" if by_head else ""
    config |= {
        "kv_b_by_head": by_head,
        "kv_lora_rank": meta.size("attention.kv_lora_rank"),
        "q_lora_rank": meta.size("attention.q_lora_rank", 0, least=0) or None,
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": meta.size(f"attention.key_length{suffix}") - rope,
        "v_head_dim": meta.size(f"attention.value_length{suffix}"),
    }
    magnitude = 10 * meta.get("rope.scaling.yarn_log_multiplier", 0)
    config["rope_parameters"] |= {
        "partial_rotary_factor": 1.0,
        "mscale": magnitude,
        "mscale_all_dim": magnitude,
    }


_GGUF_NAMES = {
    **USUAL_NAMES,
    **{f"layers.self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b", "kv_b")},
    **{f"layers.self_attn.{part}_proj.{{}}": f"attn_{part}" for part in ("k_b", "v_b")},
    **{f"layers.self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    "layers.self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
}
# Some converters write `kv_b_proj` in both forms.
_GGUF = GgufTranslation(
    "deepseek2", _GGUF_NAMES, _read_gguf, unused=("attn_kv_b", "attn_k_b", "attn_v_b")
)
_DEEPSEEK = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_GLM_FLASH = _DEEPSEEK | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}

ARCHITECTURES = [
    Architecture(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _build,
        _DEEPSEEK,
        [_GGUF],
    ),
    Architecture("glm4_moe_lite", "Glm4MoeLiteForCausalLM", _build, _GLM_FLASH),
]
