"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend, CacheShape, KVCache, StagedBatch
from headrace.engine.backends.batch import Floats
from headrace.engine.info import ModelInfo


class Forward(NamedTuple):
    hidden: Tensor  # [T, H] after the final norm; good until the next call
    exit_depths: list[int] | None = None  # [T] passes run, if the model exits early


class Model(ABC):
    info: ModelInfo
    backend: Backend
    cache_shape: CacheShape  # no layers for an encoder

    @abstractmethod
    def bind(self, cache: KVCache) -> None:
        """Use this cache from now on, and let go of any earlier one."""

    @abstractmethod
    def embed(self, batch: StagedBatch) -> Tensor:
        """Fresh float32 [T, width]. The runner overwrites the rows that images stand in."""

    @abstractmethod
    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Forward: ...

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[R, H] to float32 [R, V]."""

    def pool(self, hidden: Tensor) -> Tensor:
        """A prompt's last chunk [T, H], all of it for an encoder, to its float32 embedding."""
        return F.normalize(hidden[-1].float(), dim=0)

    def encode_tile(self, pixels: Floats) -> Generator[None, None, Tensor]:
        """Float32 [tokens_per_tile, width], pausing between `slices_per_tile` slices of work."""
        raise NotImplementedError(f"{self.info.architecture} takes no images")
