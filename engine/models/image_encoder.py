"""What an image encoder is to the engine, and how a family of models names its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from types import MappingProxyType
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.checkpoints.gguf.translation import ProjectorTranslation
from headrace.engine.info import VisionInfo
from headrace.engine.models.config import Config, ModelConfig
from headrace.engine.options import EngineOptions

Encoding = Generator[None, None, Tensor]
"""Pauses between slices of work, and then returns an image's float32 embeddings [tokens, H]."""


class ImageEncoder(ABC):
    """Turns pixels into the embeddings of an image's tokens. Every rank has all of it."""

    # Added to the decoder's configuration, where it treats an image's tokens differently.
    text_settings: Config = MappingProxyType({})

    @abstractmethod
    def load(self, backend: Backend) -> VisionInfo:
        """Reads and packs the weights."""

    @abstractmethod
    def encode(self, pixels: NDArray[Any]) -> Encoding:
        """Takes `PromptImage.pixels` through as many slices as `VisionInfo.slices` says."""


class Vision(NamedTuple):
    """How a family takes images."""

    # From the encoder's files and the decoder's configuration, before any weight is read. It may
    # raise `UnsupportedError`, and then the model takes only text.
    build: Callable[[Checkpoint, ModelConfig, EngineOptions], ImageEncoder]
    gguf: ProjectorTranslation | None = None
