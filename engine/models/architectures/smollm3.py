"""SmolLM3: Llama in which every few layers have no rotary positions."""

from headrace.engine.checkpoints.gguf.translation import GgufConfig, GgufTranslation, Metadata
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan


def _build(config: ModelConfig) -> DecoderPlan:
    flags = config.get("no_rope_layers")  # despite the name, 1 is a layer that has RoPE

    def layer(index: int) -> list[Block]:
        rotates = bool(flags[index] if flags else (index + 1) % config["no_rope_layer_interval"])
        window = config.window(index, slides=not rotates) if config.get("use_sliding_window") else 0
        attention = SelfAttention(config, window=window, rotates=rotates)
        return pre_norm_layer(config, attention, MLP(config))

    return DecoderPlan(config, [layer(index) for index in range(config.layers)])


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    layers = config["num_hidden_layers"]
    usual = [(layer + 1) % 4 > 0 for layer in range(layers)]
    config["no_rope_layers"] = [*map(int, meta.by_layer("attention.rope_pattern", layers, usual))]


ARCHITECTURES = [
    Architecture(
        "smollm3",
        "SmolLM3ForCausalLM",
        _build,
        {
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
        [GgufTranslation("smollm3", USUAL_NAMES, _read_gguf, pairs_neighbours=True)],
    )
]
