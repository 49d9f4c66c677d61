"""Replays a model's layers as CUDA graphs, one for each of a few padded shapes of a step."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch, build_batch
from headrace.engine.backends.cuda.capture import CaptureError, Step, on_every_rank, recorder
from headrace.engine.backends.cuda.staging import (
    CHUNK_TILE,
    FEW_TOKENS,
    GRAPH_CONTEXT,
    Bucket,
    DeviceBatch,
    device_batch,
    stage_batch,
)
from headrace.engine.backends.operations import CompiledStack, StagedBatch

logger = logging.getLogger("headrace")

_DECODES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
# A larger step keeps the device busy for longer than its launches take.
_MIXED = (32, *range(64, 512, 64), *range(512, 1024, 128), *range(1024, 2049, 256))
_FEW_PROMPTS = 4
_TABLE_CAPACITY = 1 << 20  # int32s; a step whose tables do not fit here runs eagerly


def decode_buckets(sequences: int) -> list[Bucket]:
    return [Bucket(size, size, 0) for size in _enough(_DECODES, max(sequences, FEW_TOKENS))]


def mixed_buckets(sequences: int, most_tokens: int) -> list[Bucket]:
    """Three of each size, since a tile of padding still costs its programs' launch."""
    buckets = set()
    for tokens in _enough(_MIXED, most_tokens):
        few_decodes, decodes = min(sequences, FEW_TOKENS), min(sequences, tokens)
        few_chunks = tokens // CHUNK_TILE + min(sequences, _FEW_PROMPTS)
        chunks = tokens // CHUNK_TILE + min(sequences, tokens // 2)
        buckets |= {
            Bucket(tokens, few_decodes, few_chunks),
            Bucket(tokens, decodes, few_chunks),
            Bucket(tokens, decodes, chunks),  # as when every sequence has drafts
        }
    return sorted(buckets)


def _enough(sizes: tuple[int, ...], needed: int) -> tuple[int, ...]:
    return sizes[: sum(size < needed for size in sizes) + 1]


class GraphedStack:
    """Replays a stack on padded batches from persistent buffers, and runs the rest eagerly."""

    def __init__(
        self,
        stack: CompiledStack,
        buckets: list[Bucket],
        warn: Callable[[str], None],
        unanimous: Callable[[bool], bool],
    ) -> None:
        self._stack = stack
        self._buckets = buckets
        self._warn = warn
        self._unanimous = unanimous
        self._replays: dict[Bucket | None, Step] | None = None

    # A capture writes to torch's generator state, and fails outside this mode after one within.
    @torch.inference_mode()
    def __call__(self, residual: Tensor, batch: StagedBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        if self._replays is None:  # only now is the residual's width known
            self._kept_tables = batch.kept_tables
            self._replays = self._record_most(residual.shape[1], batch.host, residual.device)
        replay, tables = self._replays.get(batch.bucket), batch.packed.whole
        fits = len(tables) <= len(self._tables) and batch.kept_tables is self._kept_tables
        if replay is None or not fits:
            return self._stack(residual, batch)
        self._tables[: len(tables)].copy_(tables)
        self._residual[: len(residual)].copy_(residual)
        return replay()[: len(residual)]

    def _record_most(
        self, width: int, like: Batch, device: torch.device
    ) -> dict[Bucket | None, Step]:
        """Every graph; failing that, those of decodes; failing that, none."""
        rows = self._buckets[-1].tokens
        self._tables = torch.zeros(_TABLE_CAPACITY, dtype=torch.int32, device=device)
        self._residual = torch.zeros(rows, width, dtype=torch.float32, device=device)
        self._hidden: Tensor | None = None
        decodes = [bucket for bucket in self._buckets if not bucket.chunks]
        attempts = [(decodes, "no step replays a graph")]
        if decodes != self._buckets:
            attempts.insert(0, (self._buckets, "steps with a prompt run without graphs"))
        for buckets, loss in attempts:
            try:
                record = on_every_rank(recorder(device), self._unanimous)
                # Smaller graphs then fit in the pool of the larger.
                return {
                    bucket: record(partial(self._run, self._blank(bucket, like)))
                    for bucket in reversed(buckets)
                }
            except CaptureError as error:
                logger.warning("Graphs could not be recorded", exc_info=error)
                self._warn(f"{loss} ({error})")
        return {}

    def _run(self, batch: DeviceBatch) -> Tensor:
        """All graphs leave their result in one buffer, so that none holds on to memory."""
        hidden = self._stack(self._residual[: batch.rows], batch)
        if self._hidden is None:  # in the first run, which is not captured
            self._hidden = hidden.new_empty(len(self._residual), *hidden.shape[1:])
        return self._hidden[: batch.rows].copy_(hidden)

    def _blank(self, bucket: Bucket, like: Batch) -> DeviceBatch:
        """Fill the persistent tables with padding, which stores nothing."""
        none, groups = np.empty(0, np.int32), len(like.slots)
        no_tables, no_windows = np.empty((groups, 0, 1), np.int32), np.empty((3, 0), np.int32)
        empty = build_batch([], none, none, no_tables, no_windows, block_size=1)
        if like.states is not None:
            empty.states = empty.saves = none
        blank = stage_batch(empty, None, self._tables.device, [bucket])
        packed = blank.packed.moved_to(self._tables)
        longest = GRAPH_CONTEXT, GRAPH_CONTEXT
        return device_batch(empty, blank.token_ids, packed, self._kept_tables, bucket, longest)
