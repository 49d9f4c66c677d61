"""The settings that llama.cpp's converter writes for each of transformers' configurations."""

from tests.models.gguf_inkling import inkling_settings

SIGMOID = 2
_ARCHITECTURES = {
    **dict.fromkeys(["mistral", "mixtral"], "llama"),
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], "deepseek2"),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], "gemma4"),
    "ministral3": "mistral3",
    "qwen4_moe_text": "qwen4exp",
    "gpt_oss": "gpt-oss",
    "inkling2_loop_text": "inkling2_loop",
}


def architecture_of(config):
    if config.model_type == "nemotron_h":
        return "nemotron_h_moe" if "moe" in config.layer_types else "nemotron_h"
    if config.model_type == "granitemoehybrid":
        return "granitehybrid" if "linear_attention" in config.layer_types else "granite"
    plain = config.model_type.removesuffix("_text").replace("_", "")
    return _ARCHITECTURES.get(config.model_type, plain)


def settings_of(model, architecture):
    """Each key starts with a dot, in the architecture's place."""
    stated = model.config.to_dict()
    settings = _usual(stated)
    for architectures, own in _OWN:
        if architecture in architectures.split():
            settings |= own(stated)
    if architecture == "phi3" and "long_factor" in stated["rope_parameters"]:
        settings["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    if architecture == "qwen4exp":
        settings |= _ngram_hash(model)
    if architecture == "lfm2":
        settings["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    return {f".{key}": value for key, value in settings.items() if value is not None}


def _hidden_per_head(c):
    return c["hidden_size"] // c["num_attention_heads"]


def _first(c, *keys):
    return next((c[key] for key in keys if c.get(key) is not None), None)


def _where(c, kind, value):
    kinds = _first(c, "layer_types", "layers_block_type")
    return [value if each == kind else 0 for each in kinds]


def _usual(c):
    rope = c.get("rope_parameters") or {}
    local = rope.get("sliding_attention", {})
    rope = rope.get("full_attention", rope)
    settings = {
        "block_count": c.get("num_hidden_layers") or len(c["layers_block_type"]),
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c.get("intermediate_size"),
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": c.get("head_dim"),
        "attention.value_length": c.get("head_dim"),
        "attention.layer_norm_rms_epsilon": _first(c, "rms_norm_eps", "norm_eps"),
        "attention.layer_norm_epsilon": c.get("layer_norm_epsilon"),
        "rope.freq_base": rope.get("rope_theta"),
        "rope.freq_base_swa": local.get("rope_theta"),
        "expert_count": _first(c, "num_local_experts", "num_experts", "n_routed_experts"),
        "expert_used_count": _first(c, "num_experts_per_tok", "top_k_experts"),
        "expert_feed_forward_length": c.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": _first(
            c,
            "shared_expert_intermediate_size",
            "shared_intermediate_size",
            "moe_shared_expert_intermediate_size",
        ),
        "expert_group_count": c.get("n_group"),
        "expert_group_used_count": c.get("topk_group"),
    }
    if rope.get("rope_type") in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings["rope.scaling.factor"] = rope.get("factor")
        original = rope.get("original_max_position_embeddings")
        settings["rope.scaling.original_context_length"] = original
        for key in ("beta_fast", "beta_slow", "truncate"):
            settings[f"rope.scaling.yarn_{key}"] = rope.get(key)
    return settings


def _rotated(c):
    share = c["rope_parameters"].get("partial_rotary_factor", 1)
    return {"rope.dimension_count": int((c.get("head_dim") or _hidden_per_head(c)) * share)}


def _sections(c):
    return {
        "rope.dimension_sections": [*c["rope_parameters"].get("mrope_section", [11, 11, 10]), 0]
    }


def _granite(c):
    return {
        "embedding_scale": float(c["embedding_multiplier"]),
        "attention.scale": c["attention_multiplier"],
        "residual_scale": c["residual_multiplier"],
        "logit_scale": c["logits_scaling"],
    }


def _ssm(taps, state, groups, heads, size):
    keys = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    values = (taps, state, groups, heads, heads * size)
    return {f"ssm.{key}": value for key, value in zip(keys, values, strict=True)}


def _granite4(c):
    if c["model_type"] != "granitemoehybrid":
        return {}
    keys = ("d_conv", "d_state", "n_groups", "n_heads", "d_head")
    return _ssm(*(c[f"mamba_{key}"] for key in keys)) | {
        "attention.head_count_kv": _where(c, "full_attention", c["num_key_value_heads"]),
        "rope.scaling.finetuned": "linear_attention" not in c["layer_types"],
    }


def _nemotron(c):
    keys = ("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads", "mamba_head_dim")
    settings = _ssm(*map(c.get, keys)) | {
        "attention.head_count_kv": _where(c, "full_attention", c["num_key_value_heads"]),
        "feed_forward_length": _where(c, "moe", c["moe_intermediate_size"]),
        "rope.dimension_count": _hidden_per_head(c),
        "rope.scaling.finetuned": False,
        "moe_latent_size": c["moe_latent_size"],
    }
    if "moe" in c["layers_block_type"]:
        return settings
    absent = {key: None for key in _usual(c) if key.startswith("expert")}
    return settings | absent | {"feed_forward_length": _where(c, "mlp", c["intermediate_size"])}


def _routed(c):
    return {
        "expert_shared_count": c["n_shared_experts"],
        "expert_weights_scale": c["routed_scaling_factor"],
        "expert_weights_norm": c["norm_topk_prob"],
        "leading_dense_block_count": c.get("first_k_dense_replace"),
    }


def _latent(c):
    magnitude = c["rope_parameters"].get("mscale_all_dim")
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": c["q_lora_rank"],
        "attention.kv_lora_rank": c["kv_lora_rank"],
        "attention.key_length": c["kv_lora_rank"] + c["qk_rope_head_dim"],
        "attention.value_length": c["kv_lora_rank"],
        "attention.key_length_mla": c["qk_nope_head_dim"] + c["qk_rope_head_dim"],
        "attention.value_length_mla": c["v_head_dim"],
        "rope.dimension_count": c["qk_rope_head_dim"],
        "rope.scaling.yarn_log_multiplier": magnitude and 0.1 * magnitude,
    }


def _delta(c):
    keys = ("conv_kernel_dim", "key_head_dim", "num_key_heads", "num_value_heads", "value_head_dim")
    return _ssm(*(c[f"linear_{key}"] for key in keys)) | {
        "attention.recurrent_layers": [*map(bool, _where(c, "linear_attention", 1))],
        "full_attention_interval": 4,
    }


def _qwen4(c):
    heads = (c["ngram_size"] - 1) * c["heads_per_ngram"]
    return {
        "hyper_connection.count": c["hc_count"],
        "hyper_connection.low_rank": c["hc_lowrank"],
        "attention.indexer.head_count": c["indexer_n_heads"],
        "attention.indexer.key_length": c["indexer_head_dim"],
        "attention.indexer.top_k": c["indexer_budget"],
        "attention.compress_ratios": _where(c, "indexed_attention", c["indexer_compress_ratio"]),
        "ple.layers": [number - 1 for number in c["ple_layer_ids"]],
        "ple.ngram_size": c["ngram_size"],
        "ple.heads_per_ngram": c["heads_per_ngram"],
        "ple.conv_kernel": c["ple_conv_kernel_size"],
        "ple.eos_token_id": c["eos_token_id"],
        "embedding_length_per_layer_input": c["ple_embed_dim"] // heads,
    }


def _ngram_hash(model):
    (number,) = model.config.ple_layer_ids
    table = model.model.layers[number - 1].ple.ple_embedding
    return {
        "ple.layer_multipliers": table.layer_multipliers.tolist(),
        "ple.head_offsets": table.ngram_heads_offsets.tolist(),
        "ple.head_vocab_sizes": table.ngram_heads_vocab_sizes.tolist(),
    }


def _gemma4(c):
    slides = [*map(bool, _where(c, "sliding_attention", 1))]
    full = next(iter(c["per_layer_config"].values()))
    kv_heads, width = c["num_key_value_heads"], c["intermediate_size"]
    settings = {
        "attention.key_length": full["head_dim"],
        "attention.value_length": full["head_dim"],
        "attention.key_length_swa": c["head_dim"],
        "attention.value_length_swa": c["head_dim"],
        "rope.dimension_count_swa": c["head_dim"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": c["num_kv_shared_layers"],
        "embedding_length_per_layer_input": c.get("hidden_size_per_layer_input") or 0,
        "final_logit_softcapping": c["final_logit_softcapping"],
        "rope.dimension_count": full["head_dim"],
    }
    if own := full.get("num_key_value_heads"):
        settings["attention.head_count_kv"] = [kv_heads if each else own for each in slides]
    if c["use_double_wide_mlp"]:
        sharing = c["num_kv_shared_layers"]
        settings["feed_forward_length"] = [width] * (len(slides) - sharing) + [2 * width] * sharing
    return settings


def _lfm2(c):
    return {
        "attention.head_count_kv": _where(c, "full_attention", c["num_key_value_heads"]),
        "shortconv.l_cache": c["conv_L_cache"],
        "leading_dense_block_count": c.get("num_dense_layers"),
    }


def _phi3(c):
    return {
        "attention.sliding_window": c["sliding_window"] or 0,
        "rope.scaling.original_context_length": c["original_max_position_embeddings"],
    }


def _ministral(c):
    return {
        "attention.temperature_scale": c["rope_parameters"].get("llama_4_scaling_beta"),
        "rope.scaling.yarn_log_multiplier": c["rope_parameters"].get("mscale_all_dim"),
    }


_LIKE_LLAMA = "llama mistral3 granite granitemoe granitehybrid smollm3"
_QWEN_HYBRIDS = "qwen35 qwen35moe qwen3next qwen4exp"
_OWN = [
    (f"{_LIKE_LLAMA} phi3 glm4moe {_QWEN_HYBRIDS}", _rotated),
    ("gemma3 gemma4 gpt-oss", lambda c: {"attention.sliding_window": c["sliding_window"]}),
    ("gpt-oss", lambda c: {"expert_feed_forward_length": c["intermediate_size"]}),
    ("smollm3", lambda c: {"attention.rope_pattern": [*map(bool, c["no_rope_layers"])]}),
    ("glm4moe lfm2moe inkling2_loop", lambda c: {"expert_gating_func": SIGMOID}),
    ("granite granitemoe granitehybrid", _granite),
    ("granite granitehybrid", _granite4),
    ("nemotron_h nemotron_h_moe", _nemotron),
    ("deepseek2 glm4moe nemotron_h_moe", _routed),
    ("deepseek2", _latent),
    (_QWEN_HYBRIDS, _delta),
    ("gemma4", _gemma4),
    ("lfm2 lfm2moe", _lfm2),
    ("mistral3", _ministral),
    ("phi3", _phi3),
    ("qwen35 qwen35moe qwen4exp", _sections),
    ("qwen4exp", _qwen4),
    ("inkling2_loop", inkling_settings),
    (
        f"{_LIKE_LLAMA} nemotron_h nemotron_h_moe deepseek2 lfm2 lfm2moe",
        lambda c: {"vocab_size": c["vocab_size"]},
    ),
]
