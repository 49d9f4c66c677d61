"""The paged cache on the device, and a layer's pages as the attention kernels read them."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from headrace.engine.backends.cuda import transfer
from headrace.engine.backends.layers import Attention
from headrace.engine.backends.reference.cache import DenseCache
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import PagedKV, PagedLatent
from headrace.engine.errors import StartupError

Pages = tuple[Tensor, ...]
"""One layer's entry in `DenseCache.pages`."""

# Larger ones would not fit in a program's shared memory.
_LARGEST_HEAD, _LARGEST_LATENT, _LARGEST_LATENT_KEY = 512, 512, 64


class DeviceCache(DenseCache):
    def _upload(self, slots: Sequence[int]) -> Tensor:
        # A tensor made from a list would make the host wait for the device.
        return transfer.upload([np.array(slots, np.int32)], self.data.device).parts[0].long()


def keys_and_values(pages: Pages, attention: Attention) -> tuple[Tensor, Tensor]:
    """In a layer of latents, the rotated keys are the keys and the latents are the values."""
    if len(pages) == 2:
        return pages[0], pages[1]
    return pages[0][..., -attention.head_dim :], pages[0][..., : -attention.head_dim]


def check_sizes(layout: CacheLayout) -> None:
    """Refuses a model whose heads are too large for the attention kernels."""
    for spec in {layer.spec for layer in layout.layers}:
        if isinstance(spec, PagedKV):
            _check_size("heads", spec.head_dim, _LARGEST_HEAD)
        elif isinstance(spec, PagedLatent):
            _check_size("latents", spec.latent_dim, _LARGEST_LATENT)
            _check_size("rotated keys beside latents", spec.rope_dim, _LARGEST_LATENT_KEY)


def _check_size(what: str, size: int, largest: int) -> None:
    if size > largest:
        raise StartupError(
            f"the cuda backend takes {what} of up to {largest} dimensions, and this model's"
            f" have {size}: choose the reference backend"
        )
