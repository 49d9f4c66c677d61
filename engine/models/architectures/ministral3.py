"""Ministral 3 and Devstral 2: Llama with queries that grow with the position, in steps."""

from torch import Tensor

from headrace.engine.checkpoints.gguf.translation import GgufConfig, GgufTranslation, Metadata
from headrace.engine.models.architecture import Architecture
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import ForwardContext
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.plan import DecoderPlan


class ScaledAttention(SelfAttention):
    """Nothing changes within the context that the model was first trained for."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, window=config.get("sliding_window", 0))
        rope = config.rope_parameters()
        self._beta = float(rope.get("llama_4_scaling_beta") or 0)
        self._period = int(rope["original_max_position_embeddings"])

    def project(self, x: Tensor, context: ForwardContext) -> list[Tensor]:
        queries, keys, values = super().project(x, context)
        if self._beta:
            queries = context.ops.scale_by_position(
                queries, self._beta, self._period, context.batch
            )
        return [queries, keys, values]


def _build(config: ModelConfig) -> DecoderPlan:
    layers = (
        pre_norm_layer(config, ScaledAttention(config), MLP(config)) for _ in range(config.layers)
    )
    return DecoderPlan(config, list(layers))


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    """Mistral Small 3 is written as this too, with neither of the two settings."""
    config["sliding_window"] = meta.size("attention.sliding_window", 0, least=0) or None
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": meta.get("attention.temperature_scale", 0),
        "mscale": 1.0,
        "mscale_all_dim": meta.get("rope.scaling.yarn_log_multiplier", 0),
    }


ARCHITECTURES = [
    Architecture(
        "ministral3",
        "Ministral3ForCausalLM",
        _build,
        {
            "vocab_size": 131072,
            "intermediate_size": 14336,
            "num_hidden_layers": 34,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        [GgufTranslation("mistral3", USUAL_NAMES, _read_gguf, pairs_neighbours=True)],
    )
]
