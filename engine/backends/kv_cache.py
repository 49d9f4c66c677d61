"""The paged cache as models see it. Each backend lays a layer's pages out as it likes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import PagedKV, PagedLatent, TokenSpec


class KVCache(ABC):
    """The blocks of all cache groups. Layers are numbered as in `layout`."""

    def __init__(self, layout: CacheLayout, block_size: int) -> None:
        self.layout = layout
        self.block_size = block_size

    def layer(self, index: int) -> "CacheLayer":
        return CacheLayer(self, index)

    @abstractmethod
    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole blocks, pair by pair in order."""

    @abstractmethod
    def copy_layers(
        self, slots: Sequence[int], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        """Copy these tokens from each source layer to its target, which has its group and spec."""

    def block_views(self) -> list[Tensor]:
        """All of the cache's memory, as uint8 views whose first dimension is the block.

        Flattened and joined, one block's bytes lie as `layout` says.
        """
        raise NotImplementedError(f"the blocks of a {type(self).__name__} cannot be exported")


@dataclass(frozen=True)
class CacheLayer:
    """The part of a cache that one block of a model stores into and attends to."""

    cache: KVCache
    index: int

    @property
    def group(self) -> int:
        """Which of the batch's block tables addresses it."""
        return self.cache.layout.layers[self.index].group

    @property
    def spec(self) -> TokenSpec:
        return self.cache.layout.layers[self.index].spec


def dense_token_bytes(spec: TokenSpec, itemsize: int) -> int:
    """What one token takes in one layer, with no padding."""
    if isinstance(spec, PagedKV):
        return 2 * spec.kv_heads * spec.head_dim * itemsize
    if isinstance(spec, PagedLatent):
        return (spec.latent_dim + spec.rope_dim) * itemsize
    return spec.token_bytes
