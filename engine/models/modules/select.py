"""Decides whether a checkpoint off the tuned path is a decoder, an encoder or a classifier."""

from typing import Any

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from headrace.engine.backends.base import Backend
from headrace.engine.errors import StartupError
from headrace.engine.models.base import Model
from headrace.engine.models.checkpoint import Checkpoint
from headrace.engine.models.modules.classifier import Classifier
from headrace.engine.models.modules.compatible import CompatibleDecoder
from headrace.engine.models.modules.encoder import Encoder
from headrace.engine.models.pooling import Pooling

_EMBEDDING = ("Model", "ForMaskedLM", "ForPreTraining")


def load_from_modules(
    checkpoint: Checkpoint, backend: Backend, pooling: Pooling | None, max_model_len: int | None
) -> Model:
    config = _read_config(checkpoint)
    kind, names = config.model_type, config.architectures or []
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    masked = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    name = names[0] if names else causal if causal and not masked else f"{kind} Model"
    if config.is_encoder_decoder:
        raise StartupError(f"{name} cannot be served: it is an encoder-decoder model")
    if name.endswith("ForSequenceClassification"):
        return Classifier(config, checkpoint, backend, max_model_len)
    if pooling is None and (name == causal or name.endswith("ForCausalLM")) and causal:
        return CompatibleDecoder(getattr(transformers, causal), config, checkpoint, backend)
    if pooling is None and (masked or causal) and name.endswith(_EMBEDDING):
        reads_ahead = masked or getattr(config, "use_bidirectional_attention", False)
        pooling = Pooling(("mean",) if reads_ahead else ("lasttoken",))
    if pooling is None:
        raise StartupError(f"{name} cannot be served: it is neither a text decoder nor an encoder")
    return Encoder(config, checkpoint, backend, pooling, max_model_len)


def _read_config(checkpoint: Checkpoint) -> Any:
    if (kind := checkpoint.config["model_type"]) not in transformers.CONFIG_MAPPING:
        cause = (
            "it needs remote code, which is never run" if "auto_map" in checkpoint.config else ""
        )
        cause = cause or f"transformers {transformers.__version__} does not know it"
        raise StartupError(f"the model type {kind!r} cannot be served: {cause}")
    return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
