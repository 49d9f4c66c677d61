"""What a backend does besides its operations: it packs weights, stages batches and samples."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch, Floats, Ints
from headrace.engine.backends.block_tables import BlockTables
from headrace.engine.backends.kv_cache import KVCache, dense_token_bytes
from headrace.engine.backends.layers import (
    Activation,
    Expert,
    GroupedLinear,
    Linear,
    PackedExperts,
    PackedRouter,
    Router,
)
from headrace.engine.backends.lora import LoraBank
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.operations import CompiledStack, Operations, Stack, StagedBatch
from headrace.engine.backends.quantized import Weight
from headrace.engine.backends.sampling import SamplingBatch
from headrace.engine.backends.shard import Shard
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import TokenSpec

GPU_LIMITS, CPU_LIMITS = (256, 8192), (32, 512)
_CPU_CACHE_BYTES = 4 << 30

DrawTokens = Callable[[Tensor, SamplingBatch, Tensor | None], Tensor]
"""`Backend.sample`, but from final hidden states [R, H] in place of logits."""


TrialStep = Callable[[], int]
"""Runs the most demanding step in caches of its own, frees those, and returns their bytes."""


class Collectives(Protocol):
    """Joins the results of the ranks of tensor parallelism."""

    def sum(self, x: Tensor) -> Tensor: ...

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked along a new first dimension."""


class Backend(Operations):
    name: str
    instruction_set: str
    device: torch.device
    dtype: torch.dtype  # of weights and cache
    activation_dtype: torch.dtype  # of what `norm` returns
    block_multiple = 1  # the block size must be a multiple of this
    is_gpu = False  # sets the default limits
    overlaps = False  # operations return before they finish, so steps can be prepared ahead
    warnings: tuple[str, ...] = ()  # why a faster path was passed over; shown when ready
    placement: str | None = None  # which experts are in host memory, beside a GPU
    shard = Shard()  # the part of a model that is loaded here
    collectives: Collectives  # only under tensor parallelism
    # Whether this is true on every rank. A fallback that changes a step's collectives asks first.
    unanimous: Callable[[bool], bool] = bool

    @property
    def usual_limits(self) -> tuple[int, int]:
        """The defaults of `max_num_seqs` and `max_num_batched_tokens`."""
        return GPU_LIMITS if self.is_gpu else CPU_LIMITS

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        """Take over a weight [N, K], float or quantized. With `lookup`, `embed` may read it."""

    def pack_table(self, table: Weight, *, lookup: bool = False) -> Linear:
        """As `pack`, for a weight with a row for each token: an embedding or a head."""
        return self.pack(table, lookup=lookup)

    @abstractmethod
    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        """Pack two weights [N, K] for `gated_linear`; `bias` [2N] is gate's, then up's."""

    @abstractmethod
    def pack_grouped(self, weights: Sequence[Weight]) -> GroupedLinear:
        """Pack weights of one shape [N, K] for `grouped_linear`."""

    @abstractmethod
    def pack_router(self, router: Router) -> PackedRouter: ...

    @abstractmethod
    def pack_experts(self, experts: Sequence[Expert], activation: Activation) -> PackedExperts:
        """Take over experts of one shape."""

    def card_memory(self) -> int | None:
        """Returns the bytes that it may take of a card, if it can leave experts on the host."""
        return None

    def pack_host_experts(self, experts: Sequence[Expert], activation: Activation) -> PackedExperts:
        """As `pack_experts`, but they stay in host memory."""
        return self.pack_experts(experts, activation)

    def add_ranks(self, parts: Tensor) -> Tensor:
        """Adds every rank's term [ranks, ...] in float32, from the first on."""
        total = parts[0].float()
        for part in parts[1:]:
            total += part
        return total.to(parts.dtype)

    @abstractmethod
    def allocate_cache(self, layout: CacheLayout, blocks: int, block_size: int) -> KVCache:
        """`layout` is from `plan_cache`."""

    @abstractmethod
    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        """Move a batch to the device, taking pending tokens from the `previous` draws.

        The result is good until the next call.
        """

    @abstractmethod
    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        """Rows of `table` times `scale`, as a fresh float32 [T, K]."""

    @abstractmethod
    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """[R, H] to float32 [R, V]."""

    @abstractmethod
    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        """A fresh table as `SamplerOutput` reads it, on the device. `logits` is left as it is."""

    @abstractmethod
    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        """Room for so many adapters of up to this rank, in steps of up to so many tokens."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.collectives.sum(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.collectives.gather(x.contiguous()).transpose(0, 1).flatten(1)

    def compile(self, stack: Stack) -> CompiledStack:
        """A backend may record `stack`, fuse neighbouring operations, and replay it in one call."""
        return partial(stack, self)

    def compile_draw(self, head: Callable[[Tensor], Tensor], draws: int = 1) -> DrawTokens:
        """Join the sampler to `head`, a pure function from hidden states to logits.

        A sequence usually has no more than `draws` in one call.
        """
        return lambda hidden, rows, previous: self.sample(head(hidden), rows, previous)

    def block_tables(self, groups: int, rows: int, width: int) -> BlockTables:
        """Returns empty tables for a runner, whose sequences have up to `width` blocks."""
        return BlockTables(groups, rows)

    def upload(self, indices: Ints) -> Tensor:
        """Indices to the device as int64, without waiting for it."""
        tensor = torch.from_numpy(indices.astype("int64"))
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def store_rows(self, table: Tensor, indices: Ints, rows: Tensor) -> None:
        """table[indices] = rows, in the table's type."""
        table.index_copy_(0, self.upload(indices), rows.to(table.dtype))

    def load_rows(self, table: Tensor, indices: Ints) -> Tensor:
        """A copy of table[indices]."""
        return table.index_select(0, self.upload(indices))

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Floats]]:
        """Start copying float32 tensors to the host; the function returned waits for them."""
        return lambda: [tensor.cpu().numpy() for tensor in tensors]

    def token_bytes(self, spec: TokenSpec) -> int:
        """What one token takes in one layer's cache."""
        return dense_token_bytes(spec, self.dtype.itemsize)

    def plan_cache(self, specs: Sequence[TokenSpec], context: int | None = None) -> CacheLayout:
        return CacheLayout.plan(specs, self.token_bytes, context)

    def cache_budget(self, largest_step: TrialStep) -> tuple[int, int]:
        """The bytes that the cache should take by default, and the most that it may take.

        `largest_step` is for a backend that must see its peak.
        """
        return host_cache_budget(available_memory())

    def held_bytes(self) -> int:
        """What this process holds of a GPU's memory."""
        return torch.cuda.memory_reserved(self.device) if self.device.type == "cuda" else 0


def host_cache_budget(available: int) -> tuple[int, int]:
    """As `Backend.cache_budget`, from the host memory that is left once the model has loaded."""
    return min(_CPU_CACHE_BYTES, available // 4), available * 9 // 10
