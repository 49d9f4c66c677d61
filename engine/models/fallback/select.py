"""Decides whether a checkpoint off the tuned path is a decoder, an encoder or a classifier."""

import gc
from typing import Any, NamedTuple

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from headrace.engine.backends.base import Backend
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.errors import StartupError
from headrace.engine.models.base import Model
from headrace.engine.models.fallback.classifier import Classifier
from headrace.engine.models.fallback.compatibility import IncompatibleError
from headrace.engine.models.fallback.compatible import CompatibleDecoder
from headrace.engine.models.fallback.encoder import Encoder
from headrace.engine.models.fallback.own_cache import OwnCacheDecoder
from headrace.engine.models.fallback.pooling import Pooling

_EMBEDDING = ("Model", "ForMaskedLM", "ForPreTraining")


class Modules(NamedTuple):
    """A model that has neither `decoder` nor `pooling` is a classifier."""

    config: Any
    decoder: Any = None  # transformers' class
    pooling: Pooling | None = None


def load_from_modules(
    checkpoint: Checkpoint, backend: Backend, pooling: Pooling | None, max_model_len: int | None
) -> Model:
    config, decoder, pooling = choose_modules(checkpoint, pooling)
    if decoder:
        return _load_decoder(decoder, checkpoint, backend, max_model_len)
    if pooling:
        return Encoder(config, checkpoint, backend, pooling, max_model_len)
    return Classifier(config, checkpoint, backend, max_model_len)


def choose_modules(checkpoint: Checkpoint, pooling: Pooling | None) -> Modules:
    config = _read_config(checkpoint)
    kind, names = config.model_type, config.architectures or []
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    masked = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    name = names[0] if names else causal if causal and not masked else f"{kind} Model"
    if config.is_encoder_decoder:
        raise StartupError(f"{name} cannot be served: it is an encoder-decoder model")
    if name.endswith("ForSequenceClassification"):
        return Modules(config)
    if pooling is None and (decoder := _decoder_class(name, kind)):
        return Modules(config, decoder)
    if pooling is None and (masked or causal) and name.endswith(_EMBEDDING):
        reads_ahead = masked or getattr(config, "use_bidirectional_attention", False)
        pooling = Pooling(("mean",) if reads_ahead else ("lasttoken",))
    if pooling is None:
        raise StartupError(f"{name} cannot be served: it is neither a text decoder nor an encoder")
    return Modules(config, pooling=pooling)


def _decoder_class(name: str, model_type: str) -> Any:
    """The class that the checkpoint was saved from if it generates text, and otherwise None."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    if name not in (causal, wrapper) and not name.endswith("ForCausalLM"):
        return None
    found = name if name in (causal, wrapper) else causal or wrapper or name
    return getattr(transformers, found, None)


def _load_decoder(
    kind: Any, checkpoint: Checkpoint, backend: Backend, max_model_len: int | None
) -> Model:
    """On paged attention if a trial shows that to be right, and otherwise on its own cache."""

    def read_config() -> Any:  # afresh each time, because loading changes it
        config = _read_config(checkpoint)
        return config if isinstance(config, kind.config_class) else config.get_text_config()

    try:
        return CompatibleDecoder(kind, read_config(), checkpoint, backend)
    except IncompatibleError as error:
        reason = str(error)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        reason = "its modules failed in a trial on paged attention"
    gc.collect()  # the first attempt's weights
    try:
        return OwnCacheDecoder(kind, read_config(), checkpoint, backend, max_model_len, reason)
    except IncompatibleError as error:
        raise StartupError(f"{kind.__name__} cannot be served: {error}") from error


def _read_config(checkpoint: Checkpoint) -> Any:
    if (kind := checkpoint.config["model_type"]) not in transformers.CONFIG_MAPPING:
        cause = (
            "it needs remote code, which is never run" if "auto_map" in checkpoint.config else ""
        )
        cause = cause or f"transformers {transformers.__version__} does not know it"
        raise StartupError(f"the model type {kind!r} cannot be served: {cause}")
    return checkpoint.pretrained_config()
