"""A vision transformer over an image of any size, on the backend's own kernels.

Its attention is the decoder's paged one, over a cache that lasts for one image. So a layer can
take the patches a few at a time, and the work comes in slices that are short for any image.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Batch, Ints, simple_batch
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.layers import Attention, Rope
from headrace.engine.cache.specs import PagedKV
from headrace.engine.info import EncoderCost
from headrace.engine.models.config import Config, ModelConfig, UnsupportedError
from headrace.engine.models.image_encoder import Encoding, ImageEncoder

ROW, COLUMN = 1, 2  # as `Rope.axes` numbers them
USUAL_MOST_TOKENS = 4096  # of an image; attention's cost grows with their square

_BLOCK_SIZE = 64
# Patches in a slice: enough to keep the matmuls at full speed, on a CPU and on a GPU.
_CPU_PATCHES, _GPU_PATCHES = 192, 4096


class Patches(NamedTuple):
    """Some of an image's patches."""

    values: Tensor  # float32 [N, patch * patch * 3] on the device, normalized, the channel last
    places: Tensor  # [N, 2] on the device: the row and the column of each
    grid: tuple[int, int]  # the rows and columns of the whole image


class TowerLayer(ABC):
    attention: Attention
    multiplies: int  # for one patch

    @abstractmethod
    def project(self, x: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values, from the residual stream."""

    @abstractmethod
    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The residual stream after this layer."""


class Tower(ImageEncoder):
    """A square of `merge` patches a side, each of `patch` pixels a side, becomes one token."""

    backend: Backend
    layers: Sequence[TowerLayer] = ()

    def __init__(self, patch: int, merge: int, preprocessing: Config) -> None:
        self.patch, self.merge = patch, merge
        normalizes = preprocessing.get("do_normalize", True)
        mean, deviation = (
            torch.tensor(preprocessing[key] if normalizes else unset, dtype=torch.float32)
            for key, unset in (("image_mean", 0.0), ("image_std", 1.0))
        )
        rescales = preprocessing.get("do_rescale", True)
        factor = preprocessing.get("rescale_factor", 1 / 255) if rescales else 1.0
        self._gain, self._shift = factor / deviation, -mean / deviation

    @abstractmethod
    def embed(self, patches: Patches) -> Tensor:
        """The float32 residual stream before the first layer."""

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """From the residual stream of whole tokens' patches to those tokens' embeddings."""

    def cost(self, outer_multiplies: int) -> EncoderCost:
        """`outer_multiplies` are those of one token in `embed` and `project`."""
        area, layers = self.merge**2, self.layers
        widths = sum(layer.attention.heads * layer.attention.head_dim for layer in layers)
        return EncoderCost(
            token_flops=2 * (outer_multiplies + area * sum(each.multiplies for each in layers)),
            pair_flops=4 * widths * area**2,
            stages=len(layers) + 1,
            slice_tokens=self._slice_patches // area,
        )

    def encode(self, pixels: NDArray[Any]) -> Encoding:
        """A stage ends one layer and starts the next, whose keys go into a second cache."""
        ops, size = self.backend, self._slice_patches
        values, places = self._cut(pixels)
        grid = (pixels.shape[0] // self.patch, pixels.shape[1] // self.patch)
        runs = [slice(first, first + size) for first in range(0, len(values), size)]
        batches = [_batch_of(run, places) for run in runs]
        caches = [self._scratch_cache(len(values)) for _ in self.layers[:2]]
        streams: dict[int, Tensor] = {}
        queries: dict[int, Tensor] = {}
        for stage in range(len(self.layers) + 1):
            for index, run in enumerate(runs):
                if stage or index:
                    yield
                batch = ops.stage(batches[index])  # afresh, as the decoder has staged since
                if stage:
                    ending, cache = self.layers[stage - 1], caches[(stage - 1) % 2]
                    attended = ops.attend(queries.pop(index), ending.attention, cache, batch)
                    x = ending.finish(streams[index], attended)
                else:
                    own = self._normalize(values[run])
                    x = self.embed(Patches(own, ops.upload(places[run]), grid))
                if stage < len(self.layers):
                    starting = self.layers[stage]
                    q, k, v = starting.project(x)
                    ops.store(k, v, starting.attention, caches[stage % 2], batch)
                    streams[index], queries[index] = x, q.contiguous()
                else:
                    streams[index] = self.project(x).float()
        return torch.cat(list(streams.values()))

    @property
    def _slice_patches(self) -> int:
        area = self.merge**2
        return max(1, (_GPU_PATCHES if self.backend.is_gpu else _CPU_PATCHES) // area) * area

    def _cut(self, pixels: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
        """The patches [N, patch * patch, 3] and their places [N, 2], token by token."""
        patch, merge = self.patch, self.merge
        rows, columns = (side // (patch * merge) for side in pixels.shape[:2])
        cells = pixels.reshape(rows, merge, patch, columns, merge, patch, 3)
        places = np.indices((rows * merge, columns * merge), np.int32)
        places = places.reshape(2, rows, merge, columns, merge).transpose(1, 3, 2, 4, 0)
        values = cells.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, patch * patch, 3)
        return values, places.reshape(-1, 2)

    def _normalize(self, values: NDArray[Any]) -> Tensor:
        device = self.backend.device
        floats = torch.tensor(values, device=device).float()
        return (floats * self._gain.to(device) + self._shift.to(device)).flatten(1)

    def _scratch_cache(self, patches: int) -> CacheLayer:
        attention, blocks = self.layers[0].attention, -(-patches // _BLOCK_SIZE)
        layout = self.backend.plan_cache([PagedKV(attention.kv_heads, attention.head_dim)])
        return self.backend.allocate_cache(layout, blocks, _BLOCK_SIZE).layer(0)


def axial_rope(head_dim: int, theta: float, axes: tuple[int, int], device: torch.device) -> Rope:
    """Half of a head's pairs turn by the first of `axes`, and the rest by the second."""
    pairs = head_dim // 4
    frequencies = float(theta) ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    by_pair = torch.tensor(axes, dtype=torch.int32).repeat_interleave(pairs)
    return Rope(frequencies.repeat(2).to(device), axes=by_pair.to(device))


def check_tokens(text: ModelConfig, *token_ids: int | None) -> None:
    """Raises unless the decoder has the tokens that stand for an image."""
    if not all(token_id in range(text.vocab_size) for token_id in token_ids):
        raise UnsupportedError("its vocabulary has no tokens for images")


def _batch_of(run: slice, places: Ints) -> Batch:
    """These patches, each of which sees all of the image's, and turns only by its place."""
    own, blocks = places[run], list(range(-(-len(places) // _BLOCK_SIZE)))
    batch = simple_batch([([0] * len(own), run.start, blocks)], _BLOCK_SIZE)
    batch.rotary_positions = np.zeros(len(own), np.int32)
    batch.image_places = np.column_stack([own, len(places) - 1 - batch.positions]).astype(np.int32)
    return batch
