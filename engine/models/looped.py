"""Looped models (Ouro): one stack of layers run several times, which a token may leave early."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Batch, Ints
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.cache.specs import PagedKV
from headrace.engine.checkpoints.checkpoint import Checkpoint
from headrace.engine.models.base import LayerCache
from headrace.engine.models.decoder import Decoder
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.plan import DecoderPlan
from headrace.engine.models.weights import Weights
from headrace.engine.options import EngineOptions

_LEAST_DEPTH = 2

Rows = NDArray[np.intp]  # of a batch's tokens, ascending


class LoopedDecoder(Decoder):
    """Each pass has its own cache layers, unless `shared`: then it overwrites the last's."""

    def __init__(
        self, plan: DecoderPlan, checkpoint: Checkpoint, backend: Backend, options: EngineOptions
    ) -> None:
        super().__init__(plan, checkpoint, backend, options)
        passes, info = plan.config.size("total_ut_steps"), self.info
        self.threshold = options.early_exit_threshold or plan.config["early_exit_threshold"] or 1.0
        self.shared = options.loop_kv == "shared"
        self.exit_depths: Counter[int] = Counter()  # how often the gate chose each
        self.info = replace(
            info,
            body_parameters=passes * info.body_parameters,
            attention_width=passes * info.attention_width,
            passes=passes,
            output_cacheable=self.threshold >= 1,
            prefix_cacheable=not self.shared,
        )
        # No windows, so that there is one cache group, within which early exit copies layers.
        specs = [replace(spec, window=0) for spec in self.cache_specs if isinstance(spec, PagedKV)]
        self.cache_specs = specs * (1 if self.shared else passes)

    def bind(self, caches: Sequence[LayerCache]) -> None:
        assert isinstance(caches[0], CacheLayer)
        self._cache = caches[0].cache
        every_pass = {self._cache_layers(depth) for depth in range(1, self.info.passes + 1)}
        self._stacks = {own: self._compile(caches[own.start : own.stop]) for own in every_pass}

    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        """A prompt's tokens take every pass. The gate decides for the others, each time alike."""
        host, full = batch.host, self.info.passes
        depths = np.full(len(embeddings), full, np.int32)
        gated = host.sampled if self.threshold < 1 else None
        if gated is not None:
            depths[gated] = 0
        staging = _Staging(self, batch)
        for rows in self._rounds(host):
            self._loop(embeddings, rows, depths, staging)
        if gated is not None:
            self.exit_depths.update(depths[gated].tolist())
        return embeddings

    def _load(self, weights: Weights, head: str) -> None:
        super()._load(weights, head)
        declared = {"early_exit_gate": Matrix(1, self.plan.config.hidden_size)}
        self.gate = weights.of("", declared).linear(*declared)

    def _cache_layers(self, depth: int) -> range:
        first = 0 if self.shared else (depth - 1) * len(self.plan.layers)
        return range(first, first + len(self.plan.layers))

    def _rounds(self, batch: Batch) -> list[Rows]:
        """In a shared cache, a token must finish all its passes before the next one reads it."""
        if not self.shared:
            return [np.arange(len(batch.positions))]
        firsts, counts = batch.starts[:-1].astype(np.intp), np.diff(batch.starts)
        return [firsts[counts > offset] + offset for offset in range(counts.max())]

    def _loop(self, states: Tensor, rows: Rows, depths: Ints, staging: "_Staging") -> None:
        """Take these rows of `states` through their passes, and settle the depths that are 0."""
        # -log of the chance of still being in the loop, which is prod(1 - sigmoid(gate)).
        surprise = np.zeros(len(depths))
        for depth in range(1, self.info.passes + 1):
            index = self.backend.upload(rows.astype(np.int32))
            stack = self._stacks[self._cache_layers(depth)]
            hidden = stack(states.index_select(0, index), staging.select(rows))
            states.index_copy_(0, index, hidden.float())
            undecided = rows[depths[rows] == 0]
            if depth == self.info.passes:
                depths[undecided] = depth
                return
            if len(undecided):
                surprise[undecided] += np.logaddexp(0, self._ask_gate(states, undecided))
                if depth >= _LEAST_DEPTH:
                    depths[undecided[surprise[undecided] >= -math.log1p(-self.threshold)]] = depth
            leaving = depths[rows] == depth
            self._finalize(staging.whole.slots[0, rows[leaving]].tolist(), depth)
            if not len(rows := rows[~leaving]):
                return

    def _ask_gate(self, states: Tensor, rows: Rows) -> NDArray[np.float64]:
        backend = self.backend
        hidden = states.index_select(0, backend.upload(rows.astype(np.int32)))
        (logits,) = backend.download([backend.logits(hidden, self.gate)])()
        return logits[:, 0].astype(np.float64)

    def _finalize(self, slots: list[int], depth: int) -> None:
        """Before the next pass, in which a later token of the same step may read these."""
        if slots and not self.shared:
            for skipped in range(depth + 1, self.info.passes + 1):
                self._cache.copy_layers(
                    slots, self._cache_layers(depth), self._cache_layers(skipped)
                )


class _Staging:
    """Keeps on the device the part of a batch that is in the loop."""

    def __init__(self, model: Decoder, batch: StagedBatch) -> None:
        self.whole = batch.host
        self._backend = model.backend
        self._staged = batch
        self._rows: Rows = np.arange(len(batch.host.positions))

    def select(self, rows: Rows) -> StagedBatch:
        if not np.array_equal(rows, self._rows):
            self._rows, self._staged = rows, self._backend.stage(_part_of(self.whole, rows))
        return self._staged


def _part_of(batch: Batch, rows: Rows) -> Batch:
    """Each run of consecutive tokens becomes a sequence, on the blocks of the one it came from."""
    owners = np.searchsorted(batch.starts, rows, side="right") - 1
    firsts = np.flatnonzero(np.r_[True, (np.diff(rows) > 1) | (np.diff(owners) > 0)])
    owners, is_kept = owners[firsts], batch.table_rows is not None
    return Batch(
        token_ids=np.zeros(len(rows), np.int32),  # they have been embedded already
        positions=batch.positions[rows],
        slots=batch.slots.take(rows, axis=1),
        starts=np.append(firsts, len(rows)).astype(np.int32),
        block_tables=batch.block_tables if is_kept else batch.block_tables.take(owners, axis=1),
        sinks=batch.sinks[owners],
        windows=batch.windows[owners],
        dropped=batch.dropped[owners],
        table_rows=batch.rows_of(owners) if is_kept else None,
        kept_tables=batch.kept_tables,
    )
