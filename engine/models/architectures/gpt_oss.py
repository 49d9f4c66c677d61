"""gpt-oss: learned attention sinks, a window in every other layer, and clamped experts."""

from headrace.engine.checkpoints.gguf.translation import GgufConfig, GgufTranslation, Metadata
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan


def _build(config: ModelConfig) -> DecoderPlan:
    if (config.get("swiglu_limit", 7), config.get("swiglu_alpha", 1.702)) != (7, 1.702):
        raise UnsupportedError("its experts' activation has other constants than the kernels'")
    routing, width = Routing.softmax(config), config.size("intermediate_size")

    def layer(index: int) -> list[Block]:
        window = config.window(index, slides=index % 2 == 0)
        attention = SelfAttention(config, window=window, learned_sinks=True)
        experts = Experts(config, routing, width, activation="clamped_swiglu", interleaved=True)
        return pre_norm_layer(config, attention, experts)

    return DecoderPlan(config, [layer(index) for index in range(config.layers)])


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    config |= meta.windows(config["num_hidden_layers"], period=2)
    config["intermediate_size"] = meta.size("expert_feed_forward_length")
    if config["rope_parameters"]["rope_type"] == "yarn":  # earlier files could not say so
        config["rope_parameters"].setdefault("truncate", False)


_GGUF_NAMES = {**USUAL_NAMES, "layers.self_attn.sinks": "attn_sinks.weight"}

ARCHITECTURES = [
    Architecture(
        "gpt_oss",
        "GptOssForCausalLM",
        _build,
        {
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
        [GgufTranslation("gpt-oss", _GGUF_NAMES, _read_gguf)],
    )
]
