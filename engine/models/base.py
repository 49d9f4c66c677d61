"""What the runner asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.kv_cache import CacheLayer, KVCache
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import CacheSpec
from headrace.engine.info import ModelInfo
from headrace.engine.models.image_encoder import ImageEncoder
from headrace.engine.models.lora_targets import AdaptedLinears, Target

LayerCache = CacheLayer | Tensor
"""What one `CacheSpec` gets: a layer of the paged cache, or float32 states [slots, floats]."""


class Model(ABC):
    info: ModelInfo
    backend: Backend
    cache_specs: Sequence[CacheSpec] = ()  # none for an encoder
    lora_targets: Sequence[Target] = ()  # the linears that can take adapters
    unused_modules: Collection[str] = ()  # never run, so an adapter's weights for them do nothing
    lora: AdaptedLinears | None = None  # once they have been given slots
    read_out: Callable[[Tensor], Tensor] | None = None  # does the work of `pool`, if it is set
    image_encoder: ImageEncoder | None = None  # with `info.vision`
    taps: Sequence[int] = ()  # layers whose outputs a `Decoder` is to hand on; set before `bind`
    usual_sequences: int | None = None  # the default of `max_num_seqs`, if not the device's

    def allocate_cache(self, layout: CacheLayout, blocks: int, block_size: int) -> KVCache:
        """Allocates the paged cache whose layers `bind` later attaches to this model."""
        return self.backend.allocate_cache(layout, blocks, block_size)

    @abstractmethod
    def bind(self, caches: Sequence[LayerCache]) -> None:
        """Uses these from now on, one for each of `cache_specs`, and lets go of earlier ones."""

    @abstractmethod
    def embed(self, batch: StagedBatch) -> Tensor:
        """Fresh float32 [T, width]. The runner overwrites the rows that images stand in."""

    @abstractmethod
    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        """[T, H] after the final norm, and behind that any `taps`; good until the next call."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[R, H] to float32 [R, V]."""

    def pool(self, hidden: Tensor) -> Tensor:
        """A prompt's last chunk [T, H], all of it for an encoder, to its float32 embedding."""
        return self.read_out(hidden) if self.read_out else F.normalize(hidden[-1].float(), dim=0)
