"""The one table of tiny models. Every test that holds for all architectures runs on each row."""

import torch

from tests.models.checks import GEMMA, save_model
from tests.tiny import VOCAB

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LONGROPE = {
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
}
PHI_LONG = {
    "hidden_size": 64,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 128,
}
ODD = {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "head_dim": 10}
MIXTURE = {"num_local_experts": 5, "num_experts_per_tok": 3}
QWEN_MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.4}
GRANITE |= {"logits_scaling": 0.8, "rms_norm_eps": 0.05}
GPT_OSS = MIXTURE | {"head_dim": 16, "sliding_window": 9, "intermediate_size": 96}
SHARED = QWEN_MIXTURE | {"shared_expert_intermediate_size": 40}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 11}
GEMMA4 |= {"final_logit_softcapping": 4.0, "vocab_size_per_layer_input": VOCAB}
KINDS = ["sliding_attention", "full_attention"]
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": KINDS * 2,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_EXPERTS = GEMMA4 | {
    "layer_types": KINDS,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
ROUTED |= {"routed_scaling_factor": 1.7, "n_group": 1, "topk_group": 1}
GROUPED = ROUTED | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 22, "qk_rope_head_dim": 6, "qk_nope_head_dim": 13, "v_head_dim": 11}
LATENT |= {"num_key_value_heads": 4, "attention_bias": True}
DEEPSEEK = LATENT | GROUPED | {"q_lora_rank": 19, "first_k_dense_replace": 1, "n_shared_experts": 2}
DEEPSEEK |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 5, "n_groups": 2, "ssm_state_size": 7}
NEMOTRON |= ROUTED | {"head_dim": 10, "moe_shared_expert_intermediate_size": 26}
NEMOTRON |= {"num_hidden_layers": ...}
GRANITE4 = GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 9, "shared_intermediate_size": 45}
GRANITE4 |= {"layer_types": ["linear_attention", "full_attention"], "mamba_proj_bias": True}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
MINISTRAL = {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
MINISTRAL |= YARN | {"factor": 64.0, "original_max_position_embeddings": 32}
# A query sees 8 tokens and its unfinished group. With fewer heads, scores would tie at zero.
QWEN4 = DELTA | {"hc_lowrank": 10, "output_gate_type": "sigmoid", "partial_rotary_factor": 0.25}
QWEN4 |= {"indexer_n_heads": 14, "indexer_kv_heads": 1, "indexer_head_dim": 20}
QWEN4 |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [3], "ple_embed_dim": 24, "heads_per_ngram": 2}
NGRAMS |= {"ngram_vocab_size_base": 50, "split_ngram_parts": 4}
# Two blocks of two layers run three times. The limits are low enough to clip some heads.
INKLING = {"num_hidden_layers": 7, "n_layers_per_attn_res_block": 2, "unpadded_vocab_size": VOCAB}
INKLING |= {"layer_types": ["hybrid_sliding", "hybrid"] * 3 + ["hybrid_sliding"]}
INKLING |= {"loop_layer_index_start": 2, "loop_layer_index_end": 6, "loop_gate_rank": 6}
INKLING |= {"head_dim": 12, "swa_head_dim": 20, "sliding_window_size": 11, "rel_extent": 21}
INKLING |= {"swa_num_attention_heads": 6, "swa_num_key_value_heads": 2, "d_rel": 5}
INKLING |= {"qk_l2_clip_threshold": 4.5, "rel_l2_clip_threshold": 3.0, "log_scaling_n_floor": 6}
INKLING |= {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# With this scale no two experts come within 1e-4 of a tie on the usual prompts.
INKLING |= {"intermediate_size": 24, "route_scale": 1.75, "final_logit_softcapping": 6.0}

# By name: the model type, and the settings of its configuration.
CASES = {
    "llama": ("llama", {}),
    "llama3-rope-tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biases-odd-sizes": (
        "llama",
        ODD | {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral-window": ("mistral", {"sliding_window": 19}),
    "qwen2-late-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 13, "max_window_layers": 1},
    ),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR}),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "phi3-window": ("phi3", {"sliding_window": 21}),
    "phi3-longrope": ("phi3", PHI_LONG | {"rope_parameters": LONGROPE | {"type": "longrope"}}),
    "mixtral-window": ("mixtral", MIXTURE | {"sliding_window": 17}),
    "qwen3-moe-one-dense-layer": ("qwen3_moe", QWEN_MIXTURE | {"mlp_only_layers": [0]}),
    "qwen3-moe-renormalized": ("qwen3_moe", QWEN_MIXTURE | {"norm_topk_prob": True}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | MIXTURE | {"tie_word_embeddings": True}),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 15},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "qwen2-moe-window": ("qwen2_moe", SHARED | {"use_sliding_window": True, "sliding_window": 8}),
    "qwen3.5": ("qwen3_5_text", DELTA | {"attention_bias": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | SHARED),
    "qwen3-next-one-dense-layer": ("qwen3_next", DELTA | SHARED | {"mlp_only_layers": [1]}),
    "qwen4": ("qwen4_text", QWEN4 | {"hc_count": 3, "output_gate_type": None}),
    "qwen4-exp": ("qwen4_exp_text", QWEN4 | SHARED | NGRAMS),
    "qwen4-moe-two-tables": (
        "qwen4_moe_text",
        QWEN4
        | SHARED
        | NGRAMS
        | {"ple_layer_ids": [1, 3], "ngram_size": 4, "indexer_compress_ratio": 2},
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "glm4-flash-whole-queries": ("glm4_moe_lite", LATENT | ROUTED | {"q_lora_rank": None}),
    "glm4-moe": (
        "glm4_moe",
        ROUTED | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*E-", "use_bias": True}),
    "nemotron-h-latent-experts": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "ME*", "moe_latent_size": 21, "mlp_bias": True},
    ),
    "granite4-experts": ("granitemoehybrid", GRANITE4 | MIXTURE),
    "granite4-dense-rope": (
        "granitemoehybrid",
        GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 7, "conv_bias": True}),
    "lfm2-moe": ("lfm2_moe", LFM2 | QWEN_MIXTURE | {"num_dense_layers": 1}),
    "ministral3": ("ministral3", {"head_dim": 18, "rope_parameters": MINISTRAL}),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | {"layer_types": KINDS}),
    "inkling2": ("inkling2_loop_text", INKLING),
}

UNEVEN = {"hidden_size": 72, "intermediate_size": 77}  # no multiple of a vector or a tile


def save_case(folder, name, **changes):
    """Returns transformers' own float32 model."""
    model_type, settings = CASES[name]
    return save_model(folder, model_type, touch_up=touch_up, **settings | changes)


def save_uneven(folder, name):
    return save_case(folder, name, **UNEVEN | CASES[name][1])


def touch_up(model):
    """Gives buffers random values too, and keeps scales near 1."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.state_dict().items():
        if name.endswith("layer_scalar"):
            weight.fill_(0.7)
        elif name.endswith("scale"):
            weight += 1
        elif name.endswith(("correction_bias", "expert_bias")):
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.2)
        elif name.endswith(".query"):
            weight *= 4  # or every softmax over depths would be nearly even
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            weight *= 0.3  # its scores have no other scale
