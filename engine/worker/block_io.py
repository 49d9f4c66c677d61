"""Copies whole blocks out of the cache and into it, beside the steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]
_View = TypeVar("_View", Bytes, Tensor)


class BlockIO(Protocol):
    """All that a block owns, as `block_bytes` bytes in the backend's own layout.

    A recurrent state is cut into `state_pieces` of that size, the last padded with zeros. They are
    numbered as further blocks: after the cache's own, slot by slot.

    Any thread may call, and a call returns when its copy is complete. Nothing here is ordered
    with the steps: none in flight may write an exported block, or touch an imported one.
    """

    block_bytes: int
    state_pieces: int

    def export_block(self, block: int, out: Bytes) -> None: ...

    def import_block(self, block: int, data: Bytes) -> None: ...


def block_io(views: Sequence[Tensor], states: Sequence[Tensor]) -> BlockIO:
    """`views` are as `KVCache.block_views` gives them, and `states` are uint8 [slots, bytes]."""
    if views[0].is_cuda:
        return DeviceBlocks(views, states)
    return HostBlocks([view.numpy() for view in views], [state.numpy() for state in states])


class _Blocks(Generic[_View]):
    def __init__(self, views: Sequence[_View], states: Sequence[_View]) -> None:
        ends: list[int] = list(accumulate((view[0].nbytes for view in views), initial=0))
        size = ends[-1]
        self.block_bytes: int = size
        self._views: list[_View] = list(views)
        self._spans: list[slice] = [slice(*bounds) for bounds in pairwise(ends)]
        self._pieces: list[_View] = [
            state[:, start : start + size]
            for state in states
            for start in range(0, state.shape[1], size)
        ]
        self.state_pieces = len(self._pieces)

    def _parts(self, block: int) -> list[tuple[_View, slice]]:
        """Its memory, and where in its row each part lies."""
        if (past := block - len(self._views[0])) < 0:
            return [
                (view[block], span) for view, span in zip(self._views, self._spans, strict=True)
            ]
        slot, piece = divmod(past, self.state_pieces)
        return [(part := self._pieces[piece][slot], slice(0, len(part)))]


class HostBlocks(_Blocks[Bytes]):
    """With numpy, because torch would start an OpenMP pool for each thread that copies."""

    def export_block(self, block: int, out: Bytes) -> None:
        for part, span in self._parts(block):
            out[span].reshape(part.shape)[...] = part
        out[span.stop :] = 0

    def import_block(self, block: int, data: Bytes) -> None:
        for part, span in self._parts(block):
            part[...] = data[span].reshape(part.shape)


class DeviceBlocks(_Blocks[Tensor]):
    """A block is gathered on the device and crosses in one copy, on a stream of its own."""

    def __init__(self, views: Sequence[Tensor], states: Sequence[Tensor]) -> None:
        super().__init__(views, states)
        self._device = views[0].device
        self._stream = torch.cuda.Stream(self._device) if views[0].is_cuda else None

    def export_block(self, block: int, out: Bytes) -> None:
        with self._beside_the_steps():
            row = torch.cat([part.flatten() for part, _ in self._parts(block)])
            torch.from_numpy(out[: len(row)]).copy_(row)
        out[len(row) :] = 0

    def import_block(self, block: int, data: Bytes) -> None:
        with self._beside_the_steps():
            row = torch.from_numpy(data).to(self._device)
            for part, span in self._parts(block):
                part.copy_(row[span].view(part.shape))

    @contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        # A new thread is on GPU 0. Leaving the stream would select that, and open a context there.
        own_device = torch.cuda.device_of(self._views[0])
        with torch.inference_mode(), own_device, torch.cuda.stream(self._stream):
            yield
        if self._stream:
            self._stream.synchronize()
