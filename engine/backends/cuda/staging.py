"""Turns a batch into the tables that the kernels read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.base import StagedBatch
from headrace.engine.backends.batch import Batch, Ints, pending_token
from headrace.engine.backends.cuda.transfer import upload
from headrace.engine.backends.reference_sampling import resolve_pending

_CHUNK_TILE = 64
_INVARIANT_TILE = 16  # one size for chunks and decodes alike, so that one kernel computes both


@dataclass(frozen=True)
class Tiles:
    """Runs of up to `tokens` consecutive tokens of one sequence: attention's units of work."""

    tokens: int
    # [tiles, 7] first token, count (0 for padding), first position, start of the sequence's
    # block table, sinks, window, dropped
    records: Tensor
    longest: int  # no query sees more keys than this


@dataclass(frozen=True)
class GroupTables:
    """Of one cache group."""

    tokens: Tensor  # [rows, 3] slot (-1 for padding), position, position for sinks (-1: none)
    tiles: list[Tiles]


@dataclass(eq=False)
class DeviceBatch(StagedBatch):
    groups: list[GroupTables]
    block_tables: Tensor  # flat, so that its width is no part of any kernel's arguments
    whole: Tensor  # holds all of them, the block tables last
    padded: bool  # then all but the block tables lie where `rows` alone puts them

    @property
    def rows(self) -> int:
        return len(self.groups[0].tokens)


def stage_batch(
    batch: Batch,
    previous: Tensor | None,
    device: torch.device,
    *,
    invariant: bool,
    pad_to: int = 0,
) -> DeviceBatch:
    """`pad_to` is for a batch with one token to each sequence."""
    sinks = np.where(batch.windows > 0, batch.sinks, 0)
    counts = np.diff(batch.starts)
    # In int64: a window may be as large as int32 allows.
    near = np.repeat(np.where(sinks > 0, sinks.astype(np.int64) + batch.windows - 1, -1), counts)
    near = np.minimum(batch.positions, near)

    sizes = np.where(counts == 1, 1, _CHUNK_TILE)
    if invariant:
        sizes[:] = _INVARIANT_TILE
    kinds = [_INVARIANT_TILE if invariant else 1] if pad_to else np.unique(sizes).tolist()
    records = [_cut_tiles(batch, sinks, np.flatnonzero(sizes == size), size) for size in kinds]
    longest = [int((r[:, 2] + r[:, 1] - r[:, 6]).max(initial=1)) for r in records]

    arrays = [_pad(batch.token_ids, pad_to, 0)]
    for group, slots in enumerate(batch.slots):
        arrays.append(_pad(np.stack([slots, batch.positions, near], axis=1), pad_to, -1))
        table_start = np.array([0, 0, 0, group * batch.block_tables[0].size, 0, 0, 0], np.int32)
        arrays += [_pad(tiles + table_start, pad_to, 0) for tiles in records]
    packed = upload([*arrays, batch.block_tables.ravel()], device)
    ids, *parts, block_tables = packed.parts
    ids = ids[: len(batch.token_ids)]
    if (lowest := int(batch.token_ids.min(initial=0))) < 0:
        # On the device, a bad index would end the CUDA context and with it every request.
        if previous is None or pending_token(lowest) >= len(previous):
            raise IndexError("a pending token names a row that the previous step did not draw")
        ids = resolve_pending(ids, previous)
    groups = []
    for first in range(0, len(parts), 1 + len(kinds)):
        tiles = map(Tiles, kinds, parts[first + 1 :], longest)
        groups.append(GroupTables(parts[first], list(tiles)))
    return DeviceBatch(batch, ids, groups, block_tables, packed.whole, bool(pad_to))


def _cut_tiles(batch: Batch, sinks: Ints, sequences: np.ndarray, size: int) -> Ints:
    starts, ends = batch.starts[:-1], batch.starts[1:]
    each = -((starts - ends)[sequences] // size)
    owners = np.repeat(sequences, each)
    places = np.arange(len(owners)) - np.repeat(each.cumsum() - each, each)
    firsts = starts[owners] + size * places
    columns = [
        firsts,
        np.minimum(size, ends[owners] - firsts),
        batch.positions[firsts],
        owners * batch.block_tables.shape[2],
        sinks[owners],
        batch.windows[owners],
        batch.dropped[owners],
    ]
    # Backwards: a chunk's last tile has the most keys, and should not be the last to start.
    return np.stack(columns, axis=1, dtype=np.int32)[::-1]


def _pad(array: Ints, rows: int, value: int) -> Ints:
    if len(array) >= rows:
        return array
    padded = np.full((rows, *array.shape[1:]), value, np.int32)
    padded[: len(array)] = array
    return padded
