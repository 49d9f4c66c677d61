"""Replays decode steps as CUDA graphs, one for each of a few padded batch sizes."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import Stack, StagedBatch
from headrace.engine.backends.batch import build_batch
from headrace.engine.backends.cuda.staging import DeviceBatch, GroupTables, stage_batch

_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_TABLE_CAPACITY = 1 << 22  # int32s; a step with wider block tables than fit here runs eagerly
_ANY_CONTEXT = 2**31 - 1

Step = Callable[[], Tensor]


def graph_sizes(most_sequences: int | None) -> tuple[int, ...]:
    """The batch sizes to record: enough to hold `most_sequences`, if the largest can."""
    needed = sum(size < (most_sequences or _SIZES[-1]) for size in _SIZES) + 1
    return _SIZES[:needed]


class GraphedStack:
    """A `Stack` that replays padded batches from persistent buffers and runs the rest eagerly."""

    def __init__(self, stack: Stack, sizes: tuple[int, ...], *, invariant: bool) -> None:
        self._stack = stack
        self._sizes = sizes
        self._invariant = invariant
        self._replays: dict[int, Step] = {}

    # A capture writes to torch's generator state, and fails outside this mode after one within.
    @torch.inference_mode()
    def __call__(self, residual: Tensor, batch: StagedBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        if not self._replays:  # only now is the residual's width known
            self._record_all(residual.shape[1], len(batch.groups), residual.device)
        if not batch.padded or len(batch.whole) > len(self._tables):
            return self._stack(residual, batch)
        self._tables[: len(batch.whole)].copy_(batch.whole)
        self._residual[: len(residual)].copy_(residual)
        return self._replays[batch.rows]()[: len(residual)]

    def _record_all(self, width: int, groups: int, device: torch.device) -> None:
        self._tables = torch.zeros(_TABLE_CAPACITY, dtype=torch.int32, device=device)
        self._residual = torch.zeros(self._sizes[-1], width, dtype=torch.float32, device=device)
        # Under Triton's interpreter, a replay is a second run from the same buffers.
        record = _Recorder(device).record if device.type == "cuda" else lambda step: step
        replays = {}
        for size in reversed(self._sizes):  # smaller graphs then fit in the pool of the larger
            blank = self._blank(size, groups)
            replays[size] = record(partial(self._stack, self._residual[:size], blank))
        self._replays = replays

    def _blank(self, size: int, groups: int) -> DeviceBatch:
        """Fill the persistent tables with `size` rows of padding, which store nothing."""
        none = np.empty(0, np.int32)
        no_tables, no_windows = np.empty((groups, 0, 1), np.int32), np.empty((3, 0), np.int32)
        empty = build_batch([], none, none, no_tables, no_windows, block_size=1)
        tables = self._tables
        blank = stage_batch(empty, None, tables.device, invariant=self._invariant, pad_to=size)
        tables[: len(blank.whole)].copy_(blank.whole)

        def persistent(part: Tensor) -> Tensor:
            return tables[part.storage_offset() :][: part.numel()].view(part.shape)

        def in_place(group: GroupTables) -> GroupTables:
            (tiles,) = group.tiles
            tiles = replace(tiles, records=persistent(tiles.records), longest=_ANY_CONTEXT)
            return GroupTables(persistent(group.tokens), [tiles])

        return replace(
            blank,
            groups=[in_place(group) for group in blank.groups],
            block_tables=tables[len(blank.whole) :],
            whole=tables,
        )


class _Recorder:
    """Captures graphs that share one pool of memory, and so must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        gc.collect()  # an old graph, collected in the middle of a capture, would spoil it

    def record(self, step: Step) -> Step:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # The stream is entered here as well, since a failed capture does not restore it.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # A run beforehand compiles kernels and gives cuBLAS its workspace for this stream.
            # Capture begins by waiting for the whole device, so the run is over by then.
            step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                hidden = step()
        return partial(_replay, graph, hidden)


def _replay(graph: torch.cuda.CUDAGraph, hidden: Tensor) -> Tensor:
    with torch.cuda.device_of(hidden):
        graph.replay()
    return hidden
