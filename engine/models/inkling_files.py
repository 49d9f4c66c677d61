"""What Inkling-2-Mini's weights and settings are called in its safetensors and in GGUF files."""

from collections.abc import Sequence
from functools import partial

import torch

from headrace.engine.checkpoints.checkpoint import Renaming
from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    Source,
    TensorNames,
)
from headrace.engine.models.blocks.messages import MESSAGES, PAIRED_QUERIES
from headrace.engine.models.gguf_names import SIGMOID_GATING, USUAL_NAMES

SLIDING, FULL = "hybrid_sliding", "hybrid"  # in `layer_types`

# From the published checkpoint's names to those of transformers' modules, which adapters use.
PUBLISHED_NAMES: Renaming = {
    r"^model\.(llm\.)?unembed\.": "lm_head.",
    r"^model\.llm\.": "model.",
    r"\.embed\.": ".embed_tokens.",
    r"(?<!embed_tokens)\.embed_norm\.": ".embed_tokens.embed_norm.",
    r"attn_res\.attn_queries\.(\d+)": lambda found: (
        f"layers.{int(found[1]) + 1}.attention_input.query"
    ),
    r"attn_res\.mlp_queries\.(\d+)": r"layers.\1.mlp_input.query",
    r"attn_res\.output_query": "final_input.query",
    r"\.attn\.w([qkvo])_(du|dv|ud)\.": r".self_attn.\1_proj.linear.",
    r"\.attn\.([kv])_sconv\.": r".self_attn.\1_proj.sconv.",
    r"\.attn\.gate_attn\.": ".self_attn.o_proj.gate_proj.",
    r"\.attn\.attn_sink_proj\.": ".self_attn.sink_proj.",
    r"\.attn\.q_l2_clip\.": ".self_attn.q_proj.norm.",
    r"\.attn\.wr_du\.": ".self_attn.relative_position_bias.linear.",
    r"\.attn\.rel_l2_clip\.": ".self_attn.relative_position_bias.norm.",
    r"\.attn\.rel_logits_proj\.": ".self_attn.relative_position_bias.",
    r"\.attn_sconv\.": ".post_attention_convolution.",
    r"\.mlp_sconv\.": ".post_mlp_convolution.",
    r"(convolution|sconv)\.weight$": r"\1.conv1d.weight",
    r"\.static_w$": ".static_weight",
    r"\.weight_proj$": ".weight_proj.weight",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.([qkv])_input_norm\.": r".\1_input_layernorm.",
    r"\.mlp_norm\.": ".post_attention_layernorm.",
    r"\.mlp\.gate\.bias$": ".mlp.gate.e_score_correction_bias",
    r"\.controllers\.attn\.": ".q_message_gate.",
    r"\.controllers\.(k|v|mlp)\.": r".\1_message_gate.",
    r"_gate\.down_weight$": "_gate.down_proj.weight",
    r"_gate\.gain_weight$": "_gate.message_gate_proj.weight",
    r"_gate\.forget_weight$": "_gate.forget_gate_proj.weight",
}
_GGUF_SETTINGS = {
    "unpadded_vocab_size": "vocab_size_unpadded",
    "swa_head_dim": "attention.key_length_swa",
    "sliding_window_size": "attention.sliding_window",
    "d_rel": "attention.relative_length",
    "rel_extent": "attention.relative_extent",
    "qk_l2_clip_threshold": "attention.qk_clip",
    "rel_l2_clip_threshold": "attention.relative_clip",
    "log_scaling_n_floor": "attention.log_scale_floor",
    "log_scaling_alpha": "attention.log_scale_alpha",
    "conv_kernel_size": "shortconv.l_cache",
    "n_layers_per_attn_res_block": "attn_res.block_size",
    "route_scale": "expert_weights_scale",
    "mlp_gate_softcap": "activation.situ_beta",
    "mlp_up_softcap": "activation.situ_linear_beta",
    "final_logit_softcapping": "final_logit_softcapping",
    "loop_gate_rank": "loop.gate_rank",
}


def _read_gguf(meta: Metadata, config: GgufConfig, *, by_visit: bool) -> None:
    """With `by_visit`, as Unsloth writes it, `block_count` and the lists count every pass."""
    keys = ("loop.core_start", "loop.core_end", "num_loops")
    start, end, passes = map(
        meta.size, keys if by_visit else ("loop.start", "loop.end", "loop.count")
    )
    if meta.get("expert_gating_func", SIGMOID_GATING) != SIGMOID_GATING:
        raise meta.unusable("expert_gating_func")
    listed, repeats = config["num_hidden_layers"], (passes - 1) * (end - start) * by_visit

    def by_layer(key: str) -> list[int]:
        values = meta.by_layer(key, listed)
        return values[:end] + values[end + repeats :]

    slides = by_layer("attention.sliding_window_pattern")
    for ours, key in (("attention_heads", "head_count"), ("key_value_heads", "head_count_kv")):
        for count, sliding in zip(by_layer(f"attention.{key}"), slides, strict=True):
            config[f"{'swa_' if sliding else ''}num_{ours}"] = count
    config |= {ours: meta.get(key) for ours, key in _GGUF_SETTINGS.items()}
    config |= {
        "num_hidden_layers": len(slides),
        "layer_types": [SLIDING if each else FULL for each in slides],
        "loop_config": {
            "core_start": start,
            "core_end": end,
            "num_passes": passes,
            "is_varloop": meta.get("loop.varying", False),
        },
        "message_queries_by_layer": not by_visit,
    }


def _gguf_names(gates: Sequence[str]) -> TensorNames:
    """`gates` is what the format calls the four message gates."""
    attention: TensorNames = {
        **{f"{part}_proj.linear": f"attn_{part}" for part in "qkv"},
        **{f"{part}_proj.sconv.conv1d": f"attn_{part}_conv" for part in "kv"},
        **{f"{part}_proj.sconv.weight_proj": f"attn_{part}_conv_proj" for part in "kv"},
        **{
            f"{part}_proj.sconv.static_weight": Source(
                f"attn_{part}_conv.weight", adjust=lambda taps: taps.T.flip(0), transposed=True
            )
            for part in "kv"
        },
        "q_proj.norm.scale": "attn_q_clip.weight",
        "o_proj.linear": "attn_output",
        "o_proj.gate_proj": "attn_gate",
        "sink_proj": "attn_sink_proj",
        "relative_position_bias.linear": "attn_rel",
        "relative_position_bias.norm.scale": "attn_rel_clip.weight",
        "relative_position_bias.proj": Source(
            "attn_rel_bias.weight", adjust=torch.t, transposed=True
        ),
    }
    parts = {"down_proj": "down", "message_gate_proj": "gain", "forget_gate_proj": "forget"}
    return {
        **USUAL_NAMES,
        **{f"layers.self_attn.{ours}": theirs for ours, theirs in attention.items()},
        **{f"layers.{part}_input_layernorm": f"attn_{part}_inp_norm" for part in "qkv"},
        **{
            f"layers.{message}_message_gate.{ours}": f"loop_{gate}_{theirs}"
            for message, gate in zip(MESSAGES, gates, strict=True)
            for ours, theirs in parts.items()
        },
        "embed_tokens.embed_norm": "token_embd_norm",
        "final_input.query": "output_res_query.weight",
        "layers.attention_input.query": "attn_res_query.weight",
        "layers.mlp_input.query": "ffn_res_query.weight",
        "layers.post_attention_convolution.conv1d": "attn_post_conv",
        "layers.post_mlp_convolution.conv1d": "ffn_post_conv",
        "layers.message_query": "loop_msg_query.weight",
        PAIRED_QUERIES[0]: "loop_res_query.weight",
        PAIRED_QUERIES[1]: "loop_kv_res_query.weight",
    }


def _translation(name: str, gates: Sequence[str], *, by_visit: bool) -> GgufTranslation:
    read = partial(_read_gguf, by_visit=by_visit)
    return GgufTranslation(name, _gguf_names(gates), read, rotates=False, varies_by_layer=True)


GGUF_TRANSLATIONS = [
    _translation("inkling2_loop", ("q_ctrl", "k_ctrl", "v_ctrl", "ffn_ctrl"), by_visit=False),
    _translation("inkling2", ("attn", "k", "v", "mlp"), by_visit=True),
]
