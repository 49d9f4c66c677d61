"""A GPU that computes nothing, under the CUDA backend's own host code.

A step of T tokens occupies it for 5 ms + 0.02 ms x T, one step after another, which is about
an 8B model on an H100. It yields made-up tokens. Staging, the sampler's tables and the copies
into a graph's buffers all run; the launches of kernels do not.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.simulated_gpu import STEP_SECONDS, TOKEN_SECONDS, VOCABULARY
from headrace.engine.backends.base import TrialStep
from headrace.engine.backends.batch import Floats, Ints
from headrace.engine.backends.cuda.backend import CudaBackend
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.cuda.sampler import Sampler
from headrace.engine.backends.cuda.sampler_tables import RowGroup
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.reference.cache import DenseCache
from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import PagedKV
from headrace.engine.info import ModelInfo
from headrace.engine.models.base import LayerCache, Model
from headrace.engine.options import EngineOptions

_CACHE_BYTES = 54 << 30  # what an 80 GB card has left beside such a model


class SimulatedSampler(Sampler):
    _random = np.random.default_rng(0)

    def launch(
        self, logits: Tensor, group: RowGroup, previous: Tensor | None, table: Tensor
    ) -> None:
        (first, alternatives), rows, top = (
            group.header.tolist(),
            len(group.records),
            SamplerOutput.TOP,
        )
        columns = top + 3 * alternatives
        own = table.view(-1).numpy()[first * columns :][: rows * columns].reshape(rows, columns)
        own[:] = -self._random.random(own.shape, np.float32)
        ids = self._random.integers(VOCABULARY, size=(rows, 1 + alternatives))
        own[:, SamplerOutput.TOKEN], own[:, top : top + alternatives] = ids[:, 0], ids[:, 1:]
        own[:, SamplerOutput.RANK] = 1


class SimulatedBackend(CudaBackend):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(torch.device("cpu"), torch.bfloat16, options, Paths.asked_for(options))
        self.is_gpu, self.instruction_set = True, "simulated"
        self.use_sampler(SimulatedSampler)
        self.seconds = 0.0  # that the step being launched takes, on top of `STEP_SECONDS`
        self._busy_until = 0.0

    def use_sampler(self, kind: type[Sampler]) -> None:
        self._samplers[VOCABULARY] = kind(VOCABULARY, self._sequences, self.device, shared=True)

    def allocate_cache(self, layout: CacheLayout, blocks: int, block_size: int) -> KVCache:
        return DenseCache(layout, blocks, block_size, self.dtype, torch.device("meta"))

    def cache_budget(self, largest_step: TrialStep) -> tuple[int, int]:
        return _CACHE_BYTES, _CACHE_BYTES

    def store_rows(self, table: Tensor, indices: Ints, rows: Tensor) -> None:
        self.upload(indices)

    def load_rows(self, table: Tensor, indices: Ints) -> Tensor:
        return torch.zeros(len(self.upload(indices)), 1)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Floats]]:
        copied, seconds = super().download(tensors), STEP_SECONDS + self.seconds
        ends_at = self._busy_until = max(self._busy_until, time.monotonic()) + seconds
        self.seconds = 0.0

        def wait() -> list[Floats]:
            time.sleep(max(0.0, ends_at - time.monotonic()))
            return copied()

        return wait


class SimulatedModel(Model):
    """Llama-3.1-8B's sizes, with activations one number wide. `options.model` has its tokenizer."""

    backend: SimulatedBackend

    def __init__(self, options: EngineOptions) -> None:
        self.backend = SimulatedBackend(options)
        self.cache_specs = [PagedKV(8, 128)] * 32
        self.info = ModelInfo(
            folder=Path(options.model),
            architecture="Simulated",
            model_type="simulated",
            vocab_size=VOCABULARY,
            hidden_size=4096,
            context_length=131072,
            body_parameters=6_980_000_000,
            attention_width=32 * 4096,
        )

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self._stack = self.backend.compile(lambda ops, residual, batch: residual)

    def embed(self, batch: StagedBatch) -> Tensor:
        return torch.empty(len(batch.token_ids), 1)

    def forward(self, embeddings: Tensor, batch: StagedBatch) -> Tensor:
        self.backend.seconds += TOKEN_SECONDS * len(embeddings)
        return self._stack(embeddings, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden[:, :1].expand(-1, VOCABULARY)
