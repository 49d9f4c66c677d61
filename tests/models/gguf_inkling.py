"""Inkling-2-Mini's tensors and settings, as llama.cpp's converter writes them."""

import re

import numpy as np

NAMES = {
    r"^model\.": "",
    r"^layers": "blk",
    r"embed_tokens\.embed_norm": "token_embd_norm",
    r"embed_tokens": "token_embd",
    r"^lm_head": "output",
    r"^norm": "output_norm",
    r"final_input\.query": "output_res_query",
    r"attention_input\.query": "attn_res_query",
    r"mlp_input\.query": "ffn_res_query",
    r"([qkv])_input_layernorm": r"attn_\1_inp_norm",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"post_attention_convolution\.conv1d": "attn_post_conv",
    r"post_mlp_convolution\.conv1d": "ffn_post_conv",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp\.gate": "ffn_gate_inp",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps",
    r"mlp_message": "ffn_message",
    r"message_gate_proj": "gain_proj",
    r"(\w+)_message_gate\.([a-z]+)\w+": r"loop_\1_ctrl_\2",
    r"self_attn\.": "attn_",
    r"o_proj\.gate_proj": "gate",
    r"o_proj": "output",
    r"relative_position_bias": "rel",
    r"(_proj)?\.linear": "",
    r"(_proj)?\.norm\.scale": "_clip",
    r"_proj\.sconv\.weight_proj": "_conv_proj",
    r"_proj\.sconv\.\w+": "_conv",
    r"rel\.proj": "rel_bias",
}
_KEYS = {
    "vocab_size": "vocab_size",
    "vocab_size_unpadded": "unpadded_vocab_size",
    "attention.key_length_swa": "swa_head_dim",
    "attention.value_length_swa": "swa_head_dim",
    "attention.sliding_window": "sliding_window_size",
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "shortconv.l_cache": "conv_kernel_size",
    "expert_weights_scale": "route_scale",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "final_logit_softcapping": "final_logit_softcapping",
    "loop.start": "loop_layer_index_start",
    "loop.end": "loop_layer_index_end",
    "loop.count": "loop_num_passes",
    "loop.gate_rank": "loop_gate_rank",
}


def inkling_settings(c):
    slides = [kind == "hybrid_sliding" for kind in c["layer_types"]]
    return {key: c[ours] for key, ours in _KEYS.items()} | {
        "attention.head_count": [c["swa_" * s + "num_attention_heads"] for s in slides],
        "attention.head_count_kv": [c["swa_" * s + "num_key_value_heads"] for s in slides],
        "attention.sliding_window_pattern": slides,
        "rope.dimension_count": 0,
        "loop.varying": False,
    }


def renamed_for_inkling(name, values, sizes):
    if name == "model.message_input.query":
        by_layer = enumerate(values, sizes[".loop.start"])
        return [(f"blk.{layer}.loop_msg_query.weight", own) for layer, own in by_layer]
    if name.endswith("static_weight"):
        values = values[::-1].T
    elif name.endswith("bias.proj"):
        values = values.T
    for ours, theirs in NAMES.items():
        name = re.sub(ours, theirs, name)
    return [(name if name.endswith((".weight", ".bias")) else f"{name}.weight", values)]


def as_unsloth_writes(file):
    """Its blocks count every visit of a layer, and it keeps the safetensors' message queries."""
    metadata, tensors = dict(file.metadata), {}
    start, end, passes = (metadata.pop(f".loop.{key}") for key in ("start", "end", "count"))
    for key in ("head_count", "head_count_kv", "sliding_window_pattern"):
        own = metadata[f".attention.{key}"]
        metadata[f".attention.{key}"] = own[:start] + own[start:end] * passes + own[end:]
    metadata[".block_count"] += (passes - 1) * (end - start)
    metadata |= {".loop.core_start": start, ".loop.core_end": end, ".num_loops": passes}
    del metadata[".loop.varying"]
    for name, values in file.tensors.items():
        own = name.replace("q_ctrl", "attn").replace("ffn_ctrl", "mlp").replace("_ctrl", "")
        tensors[own] = values
    queries = np.stack([tensors.pop(f"blk.{i}.loop_msg_query.weight") for i in range(start, end)])
    tensors["loop_res_query.weight"] = np.concatenate(queries[:, [0, 3]])
    tensors["loop_kv_res_query.weight"] = np.concatenate(queries[:, [1, 2]])
    return type(file)("inkling2", metadata, tensors)
