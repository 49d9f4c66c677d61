"""Phi-3 and Phi-4: Llama with Q, K and V stored as one weight, and gate and up as another."""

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
    def layer() -> list[Block]:
        attention = SelfAttention(config, window=config.get("sliding_window", 0), fused=True)
        return pre_norm_layer(config, attention, MLP(config, inputs=["gate_up_proj"]))

    return DecoderPlan(config, [layer() for _ in range(config.layers)])


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    config["sliding_window"] = meta.size("attention.sliding_window", 0, least=0) or None
    original = meta.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    config["original_max_position_embeddings"] = original


ARCHITECTURES = [
    Architecture(
        "phi3",
        "Phi3ForCausalLM",
        _build,
        {
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        [GgufTranslation("phi3", {**USUAL_NAMES, "layers.mlp.gate_up_proj": "ffn_up"}, _read_gguf)],
    )
]
