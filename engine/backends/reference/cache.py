"""A paged cache in torch tensors, which the CUDA backend uses too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.cache.layout import CacheLayout, LayerPlace
from headrace.engine.cache.specs import PagedKV, PagedLatent


class DenseCache(KVCache):
    """Memory is [plane, block, bytes], with as many planes as cut no layer in two.

    If all layers have one size, each is a plane, and so its pages lie close together.
    """

    def __init__(
        self,
        layout: CacheLayout,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__(layout, block_size)
        self._plane_bytes = _plane_bytes(layout)
        size = (layout.token_bytes // self._plane_bytes, blocks, self._plane_bytes * block_size)
        self.data = torch.empty(size, dtype=torch.uint8, device=device)
        # For each layer: its keys and its values, or its latents with the rotated key behind each.
        # All are [blocks, block_size, kv_heads, size], and contiguous within a block.
        self.pages = [self._pages(place, dtype) for place in layout.layers]

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.data[:, target] = self.data[:, source]

    def copy_layers(
        self, slots: Sequence[int], sources: Sequence[int], targets: Sequence[int]
    ) -> None:
        index = self._upload(slots)
        at = index // self.block_size, index % self.block_size
        for source, target in zip(sources, targets, strict=True):
            for old, new in zip(self.pages[source], self.pages[target], strict=True):
                new.view(torch.uint8)[at] = old.view(torch.uint8)[at]  # torch cannot index FP8

    def block_views(self) -> list[Tensor]:
        return [self.data.movedim(1, 0)]

    def _upload(self, slots: Sequence[int]) -> Tensor:
        return torch.tensor(slots, dtype=torch.long, device=self.data.device)

    def _pages(self, place: LayerPlace, dtype: torch.dtype) -> tuple[Tensor, ...]:
        spec, size = place.spec, self.block_size
        plane, start = divmod(place.start, self._plane_bytes)
        own = self.data[plane, :, start * size : (start + place.stop - place.start) * size]
        if isinstance(spec, PagedLatent):
            return (own.view(dtype).unflatten(1, (size, 1, spec.latent_dim + spec.rope_dim)),)
        assert isinstance(spec, PagedKV)
        return tuple(own.view(dtype).unflatten(1, (2, size, spec.kv_heads, -1)).unbind(1))


def _plane_bytes(layout: CacheLayout) -> int:
    def cuts_no_layer(size: int) -> bool:
        whole = (layer.start // size == (layer.stop - 1) // size for layer in layout.layers)
        return layout.token_bytes % size == 0 and all(whole)

    sizes = sorted({layer.stop for layer in layout.layers} | {layout.token_bytes or 1})
    return next(filter(cuts_no_layer, sizes))
