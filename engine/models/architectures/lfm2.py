"""LFM2 and LFM2.5, dense and with experts: short convolutions, and attention in a few layers."""

from collections.abc import Callable
from functools import partial

from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.residual import Residual
from headrace.engine.models.blocks.short_convolution import ShortConvolution
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import SIGMOID_GATING, USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan


def _mlp(config: ModelConfig, width: int) -> Block:
    return MLP(config, "feed_forward", width, inputs=("w1", "w3"), output="w2", activation="silu")


def _dense(config: ModelConfig, layer: int) -> Block:
    width = config.size("intermediate_size")
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if (multiplier := config.get("block_ffn_dim_multiplier")) is not None:
            width = int(multiplier * width)
            width += -width % config.size("block_multiple_of")
    return _mlp(config, width)


def _sparse(config: ModelConfig, layer: int) -> Block:
    if layer < config["num_dense_layers"]:
        return _mlp(config, config.size("intermediate_size"))
    routing = Routing(
        config.size("num_experts"),
        config.size("num_experts_per_tok"),
        bool(config["norm_topk_prob"]),
        "sigmoid",
        eps=1e-6,
        choice_bias="expert_bias" if config["use_expert_bias"] else None,
        scale=config.multiplier("routed_scaling_factor"),
    )
    width = config.size("moe_intermediate_size")
    return Experts(config, routing, width, "feed_forward", activation="silu")


def _build(config: ModelConfig, feed_forward: Callable[[ModelConfig, int], Block]) -> DecoderPlan:
    config.require_layer_types("conv", "full_attention")

    def layer(index: int) -> list[Block]:
        attends = index in config.get("full_attn_idxs", [index])
        mixer: Block
        if config.layer_type(index, "full_attention" if attends else "conv") == "conv":
            mixer = ShortConvolution(config, "conv", config.size("conv_L_cache"))
        else:
            head_norms = "q_layernorm", "k_layernorm"
            mixer = SelfAttention(config, head_norms=head_norms, output="out_proj")
        return [
            Residual(RMSNorm(config, "operator_norm"), mixer),
            Residual(RMSNorm(config, "ffn_norm"), feed_forward(config, index)),
        ]

    layers = [layer(index) for index in range(config.layers)]
    return DecoderPlan(config, layers, final_norm=RMSNorm(config, "embedding_norm"))


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    kv_heads = meta.by_layer("attention.head_count_kv", config["num_hidden_layers"])
    config |= {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": meta.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,  # the converter has
    }


def _read_gguf_experts(meta: Metadata, config: GgufConfig) -> None:
    _read_gguf(meta, config)
    if meta.get("expert_gating_func", SIGMOID_GATING) != SIGMOID_GATING:
        raise meta.unusable("expert_gating_func")
    dense = meta.size("leading_dense_block_count", 0, least=0)
    config |= {
        "num_experts": meta.size("expert_count"),
        "num_dense_layers": dense,
        "moe_intermediate_size": meta.size("expert_feed_forward_length"),
        "routed_scaling_factor": meta.get("expert_weights_scale", 0) or 1.0,
        "use_expert_bias": meta.has_tensor(f"blk.{dense}.exp_probs_b.bias"),
    }


_GGUF_NAMES: TensorNames = {
    **{ours.replace(".mlp.", ".feed_forward."): theirs for ours, theirs in USUAL_NAMES.items()},
    **{
        f"layers.feed_forward.w{n}": f"ffn_{part}"
        for n, part in enumerate(("gate", "down", "up"), 1)
    },
    **{f"layers.self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
    **{f"layers.conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "embedding_norm": "token_embd_norm",
    "layers.operator_norm": "attn_norm",
    "layers.ffn_norm": "ffn_norm",
    "layers.self_attn.out_proj": "attn_output",
    "layers.feed_forward.expert_bias": "exp_probs_b.bias",
}
_COMMON = {
    "vocab_size": 65536,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
_SYNONYMS = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"}

ARCHITECTURES = [
    Architecture(
        "lfm2",
        "Lfm2ForCausalLM",
        partial(_build, feed_forward=_dense),
        {
            **_COMMON,
            "hidden_size": 2560,
            "intermediate_size": 12288,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        },
        [GgufTranslation("lfm2", _GGUF_NAMES, _read_gguf, varies_by_layer=True)],
        synonyms=_SYNONYMS | {"block_ff_dim": "intermediate_size"},
    ),
    Architecture(
        "lfm2_moe",
        "Lfm2MoeForCausalLM",
        partial(_build, feed_forward=_sparse),
        {
            **_COMMON,
            "hidden_size": 2048,
            "intermediate_size": 7168,
            "moe_intermediate_size": 1792,
            "num_dense_layers": 2,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "use_expert_bias": True,
            "norm_topk_prob": True,
        },
        [GgufTranslation("lfm2moe", _GGUF_NAMES, _read_gguf_experts, varies_by_layer=True)],
        synonyms=_SYNONYMS,
    ),
]
