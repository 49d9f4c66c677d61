"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence

import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend, CacheShape
from headrace.engine.backends.batch import Floats
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.info import ModelInfo
from headrace.engine.models.lora_targets import AdaptedLinears, Target


class Model(ABC):
    info: ModelInfo
    backend: Backend
    cache_shape: CacheShape  # no layers for an encoder
    layer_windows: Sequence[int] = ()  # of each cache layer, if any has a sliding window
    state_shape = (0, 0)  # recurrent layers, and the floats in the state of each
    states: Tensor  # [slots, *state_shape]; the runner sets it before `bind`, if there are any
    lora_targets: Sequence[Target] = ()  # the linears that can take adapters
    lora: AdaptedLinears | None = None  # once they have been given slots
    usual_sequences: int | None = None  # the default of `max_num_seqs`, if not the device's

    def allocate_cache(self, shape: CacheShape, blocks: int, block_size: int) -> KVCache:
        """What `bind` will be given."""
        return self.backend.allocate_cache(shape, blocks, block_size)

    @abstractmethod
    def bind(self, cache: KVCache, cache_layers: Sequence[int] = ()) -> None:
        """Use this cache from now on, and let go of any earlier one.

        `cache_layers` says where each layer's keys and values go, if not in the layers' order.
        """

    @abstractmethod
    def embed(self, batch: StagedBatch) -> Tensor:
        """Fresh float32 [T, width]. The runner overwrites the rows that images stand in."""

    @abstractmethod
    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        """[T, H] after the final norm; good until the next call."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[R, H] to float32 [R, V]."""

    def pool(self, hidden: Tensor) -> Tensor:
        """A prompt's last chunk [T, H], all of it for an encoder, to its float32 embedding."""
        return F.normalize(hidden[-1].float(), dim=0)

    def encode_tile(self, pixels: Floats) -> Generator[None, None, Tensor]:
        """Float32 [tokens_per_tile, width], pausing between `slices_per_tile` slices of work."""
        raise NotImplementedError(f"{self.info.architecture} takes no images")
