"""Turns a batch into the tables that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch, Ints, pending_token
from headrace.engine.backends.cuda.block_tables import DeviceTables
from headrace.engine.backends.cuda.splits import count_programs, share_out
from headrace.engine.backends.cuda.transfer import Packed, pad, upload
from headrace.engine.backends.layers import Attention
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.reference.sampling import resolve_pending

CHUNK_TILE = 64
GRAPH_CONTEXT = 1 << 17  # a graph has room for the shares of this many keys; more run eagerly
# In so small a batch each token is a tile, so that drafts share out a long context as decodes do.
FEW_TOKENS = 16


class Bucket(NamedTuple):
    """What a graph has room for. A batch is padded to exactly this."""

    tokens: int
    decodes: int  # tiles of one token
    chunks: int  # tiles of up to `CHUNK_TILE`


@dataclass(frozen=True)
class Tiles:
    """Runs of up to `tokens` consecutive tokens of one sequence: attention's units of work."""

    tokens: int
    # [tiles, 7] first token, count (0 for padding), first position, start of the sequence's
    # block table, sinks, window, dropped
    records: Tensor
    longest: int  # no query sees more keys than this
    image_places: Tensor | None = None  # for chunks; a token that looks ahead is always in one
    programs: Tensor | None = None  # for decodes: see `share_out`; padding has a count of 0

    def looking_ahead(self, attention: Attention) -> Tensor | None:
        """The table that tells how far each token sees ahead, if any does in this layer."""
        return self.image_places if attention.two_way else None


@dataclass(frozen=True)
class GroupTables:
    """Of one cache group."""

    # [rows, 3] slot (-1 for padding), rotary position, how far back the sinks see it (-1: no sinks)
    tokens: Tensor
    tiles: list[Tiles]
    image_places: Tensor  # [rows, 3] see `Batch.image_places`


class StateTables(NamedTuple):
    """Of a model with recurrent layers."""

    # [sequences, 4] first token, end (0 for padding), slot, whether that holds a state yet
    sequences: Tensor
    saves: Tensor  # [rows] see `Batch.saves`


@dataclass(eq=False)
class DeviceBatch(StagedBatch):
    groups: list[GroupTables]
    block_tables: Tensor  # flat, so that its width is no part of any kernel's arguments
    packed: Packed  # holds all of them, and last any block tables that the device does not keep
    bucket: Bucket | None  # if padded: then all the tables start where the bucket alone puts them
    states: StateTables | None = None

    @property
    def kept_tables(self) -> Tensor | None:
        return self.block_tables if self.host.kept_tables else None

    @property
    def rows(self) -> int:
        return len(self.groups[0].tokens)


def stage_batch(
    batch: Batch, previous: Tensor | None, device: torch.device, buckets: Sequence[Bucket] = ()
) -> DeviceBatch:
    """Padded to the first of `buckets` that has room, if any has."""
    sinks = np.where(batch.windows > 0, batch.sinks, 0)
    counts, tokens = np.diff(batch.starts), len(batch.token_ids)
    # In int64: a window may be as large as int32 allows.
    near = np.repeat(np.where(sinks > 0, sinks.astype(np.int64) + batch.windows - 1, -1), counts)
    moved_back = np.where(near < 0, -1, np.maximum(batch.positions - near, 0))

    singly = (counts == 1) | (tokens <= FEW_TOKENS)
    if (places := batch.image_places) is None:
        places = np.zeros((tokens, 3), np.int32)
    else:
        singly &= np.maximum.reduceat(places[:, 2], batch.starts[:-1]) == 0
    decodes = _cut_tiles(batch, sinks, singly, 1)
    chunks = _cut_tiles(batch, sinks, ~singly, CHUNK_TILE)
    keys = _keys_seen(decodes)
    order = np.argsort(-keys, kind="stable")
    decodes, keys = decodes[order], keys[order]
    longest = [int(seen.max(initial=1)) for seen in (keys, _keys_seen(chunks))]
    bucket = None
    if longest[0] <= GRAPH_CONTEXT:
        bucket = _first_with_room(buckets, tokens, len(decodes), len(chunks))
    room = bucket or Bucket(tokens, len(decodes), len(chunks))

    programs = pad(share_out(keys), count_programs(room.decodes) * bool(bucket), 0)
    arrays = [pad(batch.token_ids, room.tokens, 0), pad(places, room.tokens, 0), programs]
    for group, slots in enumerate(batch.slots):
        arrays.append(pad(np.stack([slots, batch.rotary, moved_back], axis=1), room.tokens, -1))
        table_start = np.array([0, 0, 0, group * batch.block_tables[0].size, 0, 0, 0], np.int32)
        arrays += [
            pad(decodes + table_start, room.decodes, 0),
            pad(chunks + table_start, room.chunks, 0),
        ]
    if batch.states is not None and batch.saves is not None:
        resumes = batch.positions[batch.starts[:-1]] > 0
        columns = [batch.starts[:-1], batch.starts[1:], batch.states, resumes]
        most = min(room.tokens, room.decodes + room.chunks) if bucket else 0
        arrays += [
            pad(np.stack(columns, axis=1, dtype=np.int32), most, 0),
            pad(batch.saves, room.tokens, -1),
        ]
    kept = batch.kept_tables.on_device() if isinstance(batch.kept_tables, DeviceTables) else None
    packed = upload([*arrays, batch.block_tables.ravel()[: None if kept is None else 0]], device)
    ids = packed.parts[0][:tokens]
    if (lowest := int(batch.token_ids.min(initial=0))) < 0:
        # On the device, a bad index would end the CUDA context and with it every request.
        if previous is None or pending_token(lowest) >= len(previous):
            raise IndexError("a pending token names a row that the previous step did not draw")
        ids = resolve_pending(ids, previous)
    return device_batch(batch, ids, packed, kept, bucket, longest)


def device_batch(
    batch: Batch,
    ids: Tensor,
    packed: Packed,
    kept_tables: Tensor | None,
    bucket: Bucket | None,
    longest: Sequence[int],
) -> DeviceBatch:
    """Names the parts of `packed`. `longest` is for the decodes, then the chunks."""
    (places, programs, *parts), groups = packed.parts[1:-1], []
    extras = (None, places), (programs, None)
    for first in range(0, 3 * len(batch.slots), 3):
        kinds = map(Tiles, (1, CHUNK_TILE), parts[first + 1 :], longest, *extras)
        used = [tiles for tiles in kinds if len(tiles.records)]
        groups.append(GroupTables(parts[first], used, places))
    states = None if batch.states is None else StateTables(*parts[-2:])
    tables = packed.parts[-1] if kept_tables is None else kept_tables
    return DeviceBatch(batch, ids, groups, tables, packed, bucket, states)


def _keys_seen(records: Ints) -> Ints:
    """At most, by each tile's last token."""
    return records[:, 2] + records[:, 1] - records[:, 6]


def _first_with_room(
    buckets: Sequence[Bucket], tokens: int, decodes: int, chunks: int
) -> Bucket | None:
    fitting = (
        b for b in buckets if b.tokens >= tokens and b.decodes >= decodes and b.chunks >= chunks
    )
    return next(fitting, None)


def _cut_tiles(batch: Batch, sinks: Ints, chosen: np.ndarray, size: int) -> Ints:
    sequences = np.flatnonzero(chosen)
    if not len(sequences):
        return np.empty((0, 7), np.int32)
    starts, ends = batch.starts[:-1], batch.starts[1:]
    each = -((starts - ends)[sequences] // size)
    owners = np.repeat(sequences, each)
    places = np.arange(len(owners)) - np.repeat(each.cumsum() - each, each)
    firsts = starts[owners] + size * places
    columns = [
        firsts,
        np.minimum(size, ends[owners] - firsts),
        batch.positions[firsts],
        batch.rows_of(owners) * batch.block_tables.shape[2],
        sinks[owners],
        batch.windows[owners],
        batch.dropped[owners],
    ]
    # Backwards: a chunk's last tile has the most keys, and should not be the last to start.
    return np.stack(columns, axis=1, dtype=np.int32)[::-1]
