"""The families on the tuned path, each as its differences from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from headrace.engine.backends.layers import Activation

Config = Mapping[str, Any]


def _never(config: Config, layer: int) -> bool:
    return False


def _always(config: Config, layer: int) -> bool:
    return True


def _from_max_window_layers(config: Config, layer: int) -> bool:
    if not config.get("use_sliding_window"):
        return False
    return _listed(config, layer, otherwise=layer >= config["max_window_layers"])


def _all_but_every_nth(config: Config, layer: int) -> bool:
    return _listed(config, layer, otherwise=(layer + 1) % config["sliding_window_pattern"] > 0)


def _never_the_last(config: Config, layer: int) -> bool:
    return layer + 1 < config["num_hidden_layers"] and _all_but_every_nth(config, layer)


def _if_enabled(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window"))


def _every_other(config: Config, layer: int) -> bool:
    return _listed(config, layer, otherwise=layer % 2 == 0)


def _smollm3_rotates(config: Config, layer: int) -> bool:
    flags = config.get("no_rope_layers")  # despite the name, 1 is a layer that has RoPE
    return bool(flags[layer] if flags else (layer + 1) % config["no_rope_layer_interval"])


def _smollm3_slides(config: Config, layer: int) -> bool:
    unrotated = not _smollm3_rotates(config, layer)
    return _if_enabled(config, layer) and _listed(config, layer, otherwise=unrotated)


def _qwen_sparse(config: Config, layer: int) -> bool:
    dense = layer in (config.get("mlp_only_layers") or ())
    return not dense and (layer + 1) % config.get("decoder_sparse_step", 1) == 0


def _qwen2_moe_slides(config: Config, layer: int) -> bool:
    early = layer % 2 == 0 and layer < config["max_window_layers"]
    return _if_enabled(config, layer) and _listed(config, layer, otherwise=early)


def _qwen_recurrent(config: Config, layer: int) -> bool:
    if types := config.get("layer_types"):
        return bool(types[layer] == "linear_attention")
    return bool((layer + 1) % config.get("full_attention_interval", 4))


def _listed(config: Config, layer: int, *, otherwise: bool) -> bool:
    types = config.get("layer_types")
    return types[layer] == "sliding_attention" if types else otherwise


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    builder: Literal["plain", "hybrid", "gemma4"] = "plain"  # what packs its weights: see loader.py
    defaults: Config = field(default_factory=dict)  # of config.json, where they are not Llama's
    slides: Callable[[Config, int], bool] = _never  # whether a layer has the sliding window
    rotates: Callable[[Config, int], bool] = _always  # whether it has RoPE
    sparse: Callable[[Config, int], bool] = _never  # whether its MLP is a mixture of experts
    recurrent: Callable[[Config, int], bool] = _never  # whether it has a gated delta rule
    fused: bool = False  # Q, K and V are stored as one weight, and so are gate and up
    head_norms: bool = False  # on queries and keys
    mlp_norm: str = "post_attention_layernorm"
    branch_norms: tuple[str, str] | None = None  # on attention's output, and on the MLP's
    norm_offset: float = 0.0  # added to every norm's stored weight
    scales_embedding: bool = False  # by the root of the hidden size
    multipliers: bool = False  # config.json scales the embedding, scores, branches and logits
    caps_logits: bool = False  # honours `final_logit_softcapping`
    learned_sinks: bool = False
    activation: Activation | None = None  # whatever config.json says
    interleaves_gate: bool = False  # an expert's gate and up are stored row by row in turn


_MISTRAL_DEFAULTS = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN2_VL_DEFAULTS = _QWEN_DEFAULTS | {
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
_QWEN3_VL_DEFAULTS = _QWEN_DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5}
_QWEN_MOE_DEFAULTS = {"hidden_size": 2048, "num_hidden_layers": 24}
_HYBRID_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_HYBRID_MOE_DEFAULTS = _HYBRID_DEFAULTS | {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_hybrid = partial(Family, builder="hybrid", recurrent=_qwen_recurrent, norm_offset=1.0)
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window_pattern": 6,
}
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}

FAMILIES = {
    "llama": Family(architecture="LlamaForCausalLM"),
    "mistral": Family(
        architecture="MistralForCausalLM",
        defaults=_MISTRAL_DEFAULTS | {"sliding_window": 4096},
        slides=_always,
    ),
    "mixtral": Family(
        architecture="MixtralForCausalLM",
        defaults=_MISTRAL_DEFAULTS | _EIGHT_EXPERTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        slides=_always,
        sparse=_always,
    ),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM", defaults=_QWEN_DEFAULTS, slides=_from_max_window_layers
    ),
    "qwen2_moe": Family(
        architecture="Qwen2MoeForCausalLM",
        defaults={
            **_QWEN_DEFAULTS,
            **_QWEN_MOE_DEFAULTS,
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
            "num_local_experts": 60,
            "num_experts_per_tok": 4,
            "norm_topk_prob": False,
        },
        slides=_qwen2_moe_slides,
        sparse=_qwen_sparse,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        slides=_from_max_window_layers,
        head_norms=True,
    ),
    "qwen3_moe": Family(
        architecture="Qwen3MoeForCausalLM",
        defaults={
            **_QWEN_DEFAULTS,
            **_QWEN_MOE_DEFAULTS,
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "moe_intermediate_size": 768,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": False,
        },
        slides=_if_enabled,
        sparse=_qwen_sparse,
        head_norms=True,
    ),
    "qwen3_next": _hybrid(
        architecture="Qwen3NextForCausalLM",
        defaults={
            **_HYBRID_MOE_DEFAULTS,
            "vocab_size": 151936,
            "intermediate_size": 5632,
            "num_hidden_layers": 48,
            "num_local_experts": 512,
            "num_experts_per_tok": 10,
            "norm_topk_prob": True,
        },
        sparse=_qwen_sparse,
    ),
    "qwen3_5_text": _hybrid(
        architecture="Qwen3_5ForCausalLM",
        defaults=_HYBRID_DEFAULTS | {"intermediate_size": 12288, "num_key_value_heads": 4},
    ),
    "qwen3_5_moe_text": _hybrid(
        architecture="Qwen3_5MoeForCausalLM",
        defaults={
            **_HYBRID_MOE_DEFAULTS,
            "num_hidden_layers": 40,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
        },
        sparse=_always,
    ),
    "qwen2_vl_text": Family(
        architecture="Qwen2VLForConditionalGeneration",
        defaults=_QWEN2_VL_DEFAULTS,
        slides=_from_max_window_layers,
    ),
    "qwen2_5_vl_text": Family(
        architecture="Qwen2_5_VLForConditionalGeneration",
        defaults=_QWEN2_VL_DEFAULTS,
        slides=_from_max_window_layers,
    ),
    "qwen3_vl_text": Family(
        architecture="Qwen3VLForConditionalGeneration",
        defaults=_QWEN3_VL_DEFAULTS | {"head_dim": 128},
        head_norms=True,
    ),
    "qwen3_vl_moe_text": Family(
        architecture="Qwen3VLMoeForConditionalGeneration",
        defaults={
            **_QWEN3_VL_DEFAULTS,
            **_QWEN_MOE_DEFAULTS,
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "tie_word_embeddings": True,
            "moe_intermediate_size": 1408,
            "num_local_experts": 60,
            "num_experts_per_tok": 4,
        },
        sparse=_qwen_sparse,
        head_norms=True,
    ),
    "granite": Family(architecture="GraniteForCausalLM", multipliers=True),
    "granitemoe": Family(
        architecture="GraniteMoeForCausalLM",
        defaults=_EIGHT_EXPERTS,
        sparse=_always,
        multipliers=True,
    ),
    "smollm3": Family(
        architecture="SmolLM3ForCausalLM",
        defaults={
            "vocab_size": 128256,
            "hidden_size": 2048,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": True,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
        },
        slides=_smollm3_slides,
        rotates=_smollm3_rotates,
    ),
    "gpt_oss": Family(
        architecture="GptOssForCausalLM",
        defaults={
            "vocab_size": 201088,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_hidden_layers": 36,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "sliding_window": 128,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "rope_theta": 1.5e5,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        slides=_every_other,
        sparse=_always,
        learned_sinks=True,
        activation="clamped_swiglu",
        interleaves_gate=True,
    ),
    "gemma3_text": Family(
        architecture="Gemma3ForCausalLM",
        defaults={
            **_GEMMA_DEFAULTS,
            "vocab_size": 262208,
            "num_hidden_layers": 26,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        slides=_all_but_every_nth,
        head_norms=True,
        mlp_norm="pre_feedforward_layernorm",
        branch_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
        scales_embedding=True,
    ),
    "gemma4_text": Family(
        architecture="Gemma4ForCausalLM",
        builder="gemma4",
        defaults={
            **_GEMMA_DEFAULTS,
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
        },
        slides=_never_the_last,
        scales_embedding=True,
        caps_logits=True,
    ),
    "phi3": Family(
        architecture="Phi3ForCausalLM",
        defaults={
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        slides=_always,
        fused=True,
    ),
    "ouro": Family(
        architecture="OuroForCausalLM",
        defaults={"total_ut_steps": 4, "early_exit_threshold": 1.0, "max_window_layers": 28},
        slides=_from_max_window_layers,
        branch_norms=("input_layernorm_2", "post_attention_layernorm_2"),
    ),
}
