"""Gemma 3: a norm on both sides of each branch, and windows in most layers."""

from headrace.engine.checkpoints.gguf.translation import (
    GgufConfig,
    GgufTranslation,
    Metadata,
    TensorNames,
)
from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.embedding import Embedding
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.blocks.residual import Residual
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan


def window(config: ModelConfig, layer: int) -> int:
    return config.window(layer, slides=(layer + 1) % config["sliding_window_pattern"] > 0)


def _build(config: ModelConfig) -> DecoderPlan:
    scale = float(config["query_pre_attn_scalar"] ** -0.5)

    def layer(index: int) -> list[Block]:
        attention = SelfAttention(
            config, window=window(config, index), scale=scale, head_norms=("q_norm", "k_norm")
        )
        return [
            Residual(
                RMSNorm(config, "input_layernorm"),
                attention,
                RMSNorm(config, "post_attention_layernorm"),
            ),
            Residual(
                RMSNorm(config, "pre_feedforward_layernorm"),
                MLP(config),
                RMSNorm(config, "post_feedforward_layernorm"),
            ),
        ]

    embedding = Embedding(config, scale=config.hidden_size**0.5)
    return DecoderPlan(config, [layer(i) for i in range(config.layers)], embedding=embedding)


GGUF_NAMES: TensorNames = {
    **USUAL_NAMES,
    "layers.post_attention_layernorm": "post_attention_norm",
    "layers.pre_feedforward_layernorm": "ffn_norm",
    "layers.post_feedforward_layernorm": "post_ffw_norm",
}


def read_gguf_windows(meta: Metadata, config: GgufConfig) -> None:
    local = {"rope_type": "default", "rope_theta": meta.get("rope.freq_base_swa", 1e4)}
    full = config["rope_parameters"]
    config["rope_parameters"] = {"full_attention": full, "sliding_attention": local}
    config |= meta.windows(config["num_hidden_layers"], period=6)


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    """The file lacks the attention's scale. Only the 27B model, with 62 layers, has its own."""
    read_gguf_windows(meta, config)
    per_head = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == 62
    config["query_pre_attn_scalar"] = per_head if is_27b else config["head_dim"]
    config["norm_offset"] = 0.0  # the converter has added it


DEFAULTS = {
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

ARCHITECTURES = [
    Architecture(
        "gemma3_text",
        "Gemma3ForCausalLM",
        _build,
        {
            **DEFAULTS,
            "vocab_size": 262208,
            "num_hidden_layers": 26,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "norm_offset": 1.0,
        },
        [GgufTranslation("gemma3", GGUF_NAMES, _read_gguf, rope_theta=1e6)],
    ),
    Wrapper("gemma3", "gemma3_text"),
]
