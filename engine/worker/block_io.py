"""Copies whole blocks out of the cache and into it, beside the steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]


class BlockIO(Protocol):
    """All that a block owns, as `block_bytes` bytes in the backend's own layout.

    Any thread may call, and a call returns when its copy is complete. Nothing here is ordered
    with the steps: none in flight may write an exported block, or touch an imported one.
    """

    block_bytes: int

    def export_block(self, block: int, out: Bytes) -> None: ...

    def import_block(self, block: int, data: Bytes) -> None: ...


def block_io(views: Sequence[Tensor]) -> BlockIO:
    """Over views as `KVCache.block_views` gives them."""
    return DeviceBlocks(views) if views[0].is_cuda else HostBlocks(views)


def _parts(views: Sequence[Tensor]) -> list[slice]:
    ends = accumulate((view[0].numel() for view in views), initial=0)
    return [slice(*bounds) for bounds in pairwise(ends)]


class HostBlocks:
    """With numpy, because torch would start an OpenMP pool for each thread that copies."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        self._parts = list(zip((view.numpy() for view in views), _parts(views), strict=True))
        self.block_bytes: int = self._parts[-1][1].stop

    def export_block(self, block: int, out: Bytes) -> None:
        for view, part in self._parts:
            out[part].reshape(view.shape[1:])[...] = view[block]

    def import_block(self, block: int, data: Bytes) -> None:
        for view, part in self._parts:
            view[block] = data[part].reshape(view.shape[1:])


class DeviceBlocks:
    """A block is gathered on the device and crosses in one copy, on a stream of its own."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        self._parts = list(zip(views, _parts(views), strict=True))
        self.block_bytes: int = self._parts[-1][1].stop
        self._device = views[0].device
        self._stream = torch.cuda.Stream(self._device) if views[0].is_cuda else None

    def export_block(self, block: int, out: Bytes) -> None:
        with self._beside_the_steps():
            row = torch.cat([view[block].flatten() for view, _ in self._parts])
            torch.from_numpy(out).copy_(row)

    def import_block(self, block: int, data: Bytes) -> None:
        with self._beside_the_steps():
            row = torch.from_numpy(data).to(self._device)
            for view, part in self._parts:
                view[block].copy_(row[part].view(view.shape[1:]))

    @contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            yield
        if self._stream:
            self._stream.synchronize()
