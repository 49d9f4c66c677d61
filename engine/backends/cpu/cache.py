"""The paged cache on the native kernels. See csrc/cache.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.engine.backends.cpu import _native
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import PagedKV, PagedLatent, TokenSpec


class PagedCache(KVCache):
    def __init__(
        self,
        machine: _native.Machine,
        format: _native.Format,
        layout: CacheLayout,
        blocks: int,
        block_size: int,
    ) -> None:
        super().__init__(layout, block_size)
        layers = [_native.LayerPlace(layer_shape(each.spec), each.start) for each in layout.layers]
        self.native = _native.Cache(machine, format, layers, layout.token_bytes, blocks, block_size)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.native.copy_block(source, target)

    def copy_layers(
        self, slots: Sequence[int], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        for source, target in zip(sources, targets, strict=True):
            for slot in slots:
                self.native.copy_slot(slot, source, target)

    def block_views(self) -> list[Tensor]:
        return [torch.from_numpy(self.native.view())]


def layer_shape(spec: TokenSpec) -> _native.LayerShape:
    if isinstance(spec, PagedLatent):
        return _native.LayerShape(1, spec.latent_dim + spec.rope_dim, True)
    assert isinstance(spec, PagedKV)
    return _native.LayerShape(spec.kv_heads, spec.head_dim, False)
