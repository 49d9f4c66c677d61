"""What a file in `architectures` states about each type of model that it builds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from headrace.engine.backends.base import Backend
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import GgufTranslation
from headrace.engine.models.config import Config, ModelConfig
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.image_encoder import Vision
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.options import EngineOptions

LoadDecoder = Callable[[DecoderPlan, Checkpoint, Backend, EngineOptions], Decoder]


@dataclass(frozen=True)
class Architecture:
    model_type: str  # as in config.json
    class_name: str  # transformers', for a checkpoint that names none
    build: Callable[[ModelConfig], DecoderPlan]  # may raise `UnsupportedError`
    defaults: Config = field(default_factory=dict)  # of config.json, where they are not Llama's
    gguf: Sequence[GgufTranslation] = ()
    load: LoadDecoder = Decoder
    synonyms: Mapping[str, str] = field(default_factory=dict)  # its own keys, and the usual ones
    # Gives a checkpoint in safetensors the names and shapes that the blocks declare.
    prepare: Callable[[Checkpoint], None] = lambda checkpoint: None

    def complete(self, stored: Config) -> Config:
        """A configuration with its defaults, and with the usual key beside each synonym."""
        usual = {key: stored[own] for own, key in self.synonyms.items() if own in stored}
        return {**self.defaults, **stored, **usual, "architectures": [self.class_name]}


@dataclass(frozen=True)
class Wrapper:
    """A type of model that keeps a decoder under `text_config`, beside encoders of other media."""

    model_type: str
    text_type: str  # the decoder's, if it names none
    tied: bool | None = None  # the wrapper's default of tie_word_embeddings; None: the decoder's
    either_ties: bool = False  # the decoder's flag counts as well as the wrapper's
    vision: Vision | None = None  # without it, only the text is served
    gguf_text_type: str | None = None  # what its decoder is read as from GGUF, if not `text_type`

    def text_config(self, wrapper: Config) -> Config:
        text = dict(wrapper.get("text_config") or wrapper)  # Qwen2-VL was once written flat
        if text.get("model_type", self.model_type) == self.model_type:
            text["model_type"] = self.text_type
        tied = wrapper.get("tie_word_embeddings", self.tied)
        if tied is None or (self.either_ties and text.get("tie_word_embeddings")):
            return text
        return text | {"tie_word_embeddings": tied}
