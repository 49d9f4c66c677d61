"""Llama, and the families that differ from it only in a window or in experts: Mistral's."""

from functools import partial

from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import GgufConfig, GgufTranslation, Metadata
from headrace.engine.models.architecture import Architecture, Wrapper
from headrace.engine.models.blocks.attention import SelfAttention
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.experts import Experts, Routing
from headrace.engine.models.blocks.mlp import MLP
from headrace.engine.models.blocks.residual import pre_norm_layer
from headrace.engine.models.config import ModelConfig, UnsupportedError
from headrace.engine.models.gguf_names import USUAL_NAMES
from headrace.engine.models.image_encoder import ImageEncoder, Vision
from headrace.engine.models.plan import DecoderPlan

_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2}


def _build(config: ModelConfig, *, slides: bool = False, sparse: bool = False) -> DecoderPlan:
    window = config.get("sliding_window", 0) if slides else 0

    def layer() -> list[Block]:
        attention, width = SelfAttention(config, window=window), config.size("intermediate_size")
        mlp = Experts(config, Routing.softmax(config), width) if sparse else MLP(config)
        return pre_norm_layer(config, attention, mlp)

    return DecoderPlan(config, [layer() for _ in range(config.layers)])


def _build_mistral(config: ModelConfig) -> DecoderPlan:
    if config.get("layer_types"):
        raise UnsupportedError("it is a Ministral by another name")
    return _build(config, slides=True)


def _idefics3_encoder(checkpoint: Checkpoint, *_: object) -> ImageEncoder:
    from headrace.engine.models.media.idefics3 import Idefics3Encoder  # imports for seconds

    return Idefics3Encoder(checkpoint)


def _read_gguf(meta: Metadata, config: GgufConfig) -> None:
    """Mistral and Mixtral are written as Llama too."""
    if window := meta.size("attention.sliding_window", 0, least=0):
        config |= {"model_type": "mistral", "sliding_window": window}
    if "num_local_experts" in config:
        config |= {"model_type": "mixtral", "sliding_window": window or None}


ARCHITECTURES = [
    Architecture(
        "llama",
        "LlamaForCausalLM",
        _build,
        gguf=[GgufTranslation("llama", USUAL_NAMES, _read_gguf, pairs_neighbours=True)],
    ),
    Architecture(
        "mistral", "MistralForCausalLM", _build_mistral, _MISTRAL | {"sliding_window": 4096}
    ),
    Architecture(
        "mixtral",
        "MixtralForCausalLM",
        partial(_build, slides=True, sparse=True),
        _MISTRAL | _MIXTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    ),
    Wrapper("mistral3", "mistral", tied=True),
    Wrapper("idefics3", "llama", vision=Vision(_idefics3_encoder)),
]
