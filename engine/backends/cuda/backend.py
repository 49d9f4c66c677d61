"""The CUDA backend: it loads weights, stages batches, compiles stacks into graphs, and samples.

This is the whole of `--no-batch-invariant`. `invariant.py` replaces its matmuls.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import GPU_LIMITS, DrawTokens, TrialStep
from headrace.engine.backends.batch import Batch, Floats
from headrace.engine.backends.block_tables import BlockTables
from headrace.engine.backends.cuda import transfer
from headrace.engine.backends.cuda.block_tables import DeviceTables
from headrace.engine.backends.cuda.cache import DeviceCache, check_sizes
from headrace.engine.backends.cuda.experts import DeviceRouter
from headrace.engine.backends.cuda.fusions import FUSIONS
from headrace.engine.backends.cuda.graphs import GraphedStack, decode_buckets, mixed_buckets
from headrace.engine.backends.cuda.host_experts import Host, overlapped
from headrace.engine.backends.cuda.kernels.grouped import StackedGroups
from headrace.engine.backends.cuda.kernels.packed import PackedLinear, packed_rows
from headrace.engine.backends.cuda.kernels.ranks import add_in_order
from headrace.engine.backends.cuda.loading import CheckedLoader
from headrace.engine.backends.cuda.lora import DeviceBank
from headrace.engine.backends.cuda.memory import profile_memory, usable_memory
from headrace.engine.backends.cuda.operations import CudaOperations
from headrace.engine.backends.cuda.paths import Paths, describe
from headrace.engine.backends.cuda.sampler import GraphedDraw, Sampler
from headrace.engine.backends.cuda.self_check import check_sampling
from headrace.engine.backends.cuda.staging import stage_batch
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
from headrace.engine.backends.operations import CompiledStack, Stack, StagedBatch
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.backends.recording import Recording
from headrace.engine.backends.reference.backend import DenseLinear
from headrace.engine.backends.reference.fp8 import cache_dtype
from headrace.engine.backends.sampling import SamplingBatch
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import TokenSpec
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

logger = logging.getLogger("headrace")

# With experts on the host, a larger step would only be slower. Its launches then cost little
# beside the CPU's work, and a graph is two for each layer.
_HOST_LIMITS, _HOST_GRAPH_TOKENS = (32, 1024), 32


class CudaBackend(CudaOperations):
    """Also takes the CPU as its device, under TRITON_INTERPRET=1: that is how CI tests it."""

    name = "cuda"
    overlaps = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, options: EngineOptions, paths: Paths
    ) -> None:
        super().__init__(device, dtype, cache_dtype(dtype, options), paths)
        self._utilization = options.gpu_memory_utilization
        self._fp8 = options.quantization == "fp8"
        self._lora: DeviceBank | None = None
        self._host: Host | None = None
        self._loader = CheckedLoader(self)
        self._samplers: dict[int, Sampler] = {}  # by the width of the logits
        self._sequences = sequences = options.max_num_seqs or GPU_LIMITS[0]
        self._buckets = [] if paths.graphs == "none" else decode_buckets(sequences)
        if paths.graphs == "mixed":
            mixed = mixed_buckets(sequences, options.max_num_batched_tokens or GPU_LIMITS[1])
            self._buckets = sorted(
                self._buckets + mixed, key=lambda b: (b.tokens, b.chunks, b.decodes)
            )

    @property
    def usual_limits(self) -> tuple[int, int]:
        return _HOST_LIMITS if self._host else super().usual_limits

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        if packed := self._loader.pack([weight], bias, lookup=lookup):
            return packed
        outputs, inputs = weight.shape
        return DenseLinear(inputs, outputs, self._load(weight), self._load_bias(bias))

    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        if packed := self._loader.pack([gate, up], bias, activation):
            return packed
        outputs, inputs = gate.shape
        return DenseLinear(inputs, outputs, self._load(gate, up), self._load_bias(bias), activation)

    def pack_grouped(self, weights: Sequence[Weight]) -> GroupedLinear:
        """Quantized weights are widened: they are a small part of a layer."""
        groups, (outputs, inputs) = len(weights), weights[0].shape
        return StackedGroups(groups, inputs, outputs, self._load(*weights).view(groups, -1, inputs))

    def pack_router(self, router: Router) -> PackedRouter:
        return self._loader.check_router(DeviceRouter.of(router, self.device, self.dtype))

    def pack_experts(self, experts: Sequence[Expert], activation: Activation) -> PackedExperts:
        return self._loader.pack_experts(experts, activation, fp8=self._fp8)

    def card_memory(self) -> int | None:
        return usable_memory(self.device, self._utilization)

    def pack_host_experts(self, experts: Sequence[Expert], activation: Activation) -> PackedExperts:
        if self._host is None:
            self._host = Host(self.device, self.dtype, int8=self._fp8)
            self._buckets = [each for each in self._buckets if each.tokens <= _HOST_GRAPH_TOKENS]
        packed, kernels = self._host.pack(experts, activation), self._host.backend.instruction_set
        self.placement = f"those of {self._host.layers} layers in host memory, on {kernels}"
        return packed

    def add_ranks(self, parts: Tensor) -> Tensor:
        return add_in_order(parts)

    def allocate_cache(self, layout: CacheLayout, blocks: int, block_size: int) -> KVCache:
        check_sizes(layout)
        return DeviceCache(layout, blocks, block_size, self.cache_dtype, self.device)

    def token_bytes(self, spec: TokenSpec) -> int:
        return dense_token_bytes(spec, self.cache_dtype.itemsize)

    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        self._lora = DeviceBank(self.device, self.dtype, slots, rank, tokens)
        return self._lora

    def block_tables(self, groups: int, rows: int, width: int) -> BlockTables:
        return DeviceTables(groups, rows, width, self.device)

    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        return stage_batch(batch, previous, self.device, self._buckets)

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        if isinstance(table, PackedLinear):
            rows = packed_rows(table, token_ids)
        else:
            assert isinstance(table, DenseLinear)
            rows = F.embedding(token_ids, table.weight).float()
        return rows if scale == 1 else rows.mul_(scale)

    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        return self._sampler(logits.shape[1])(logits, rows, previous)

    def compile(self, stack: Stack) -> CompiledStack:
        eager = partial(overlapped(Recording.of(stack)).fused(*FUSIONS).run, self)
        if not self._buckets:
            return eager
        new_graphs = partial(GraphedStack, eager, self._buckets, self.warn, self.unanimous)
        graphed = self._lora.either(new_graphs) if self._lora else new_graphs()
        return partial(self._host.run, graphed) if self._host else graphed

    def compile_draw(self, head: Callable[[Tensor], Tensor], draws: int = 1) -> DrawTokens:
        if self.paths.graphs != "mixed":
            return super().compile_draw(head)
        return GraphedDraw(head, self._sampler, self._sequences * draws, self.warn, self.unanimous)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Floats]]:
        return transfer.download(tensors)

    def cache_budget(self, largest_step: TrialStep) -> tuple[int, int]:
        if self.device.type != "cuda":
            return super().cache_budget(largest_step)
        return profile_memory(self.device, largest_step).cache_budget(self._utilization)

    def _sampler(self, vocab: int) -> Sampler:
        if vocab not in self._samplers:
            shared = self.paths.sampler == "shared"
            sampler = self._samplers[vocab] = Sampler(
                vocab, self._sequences, self.device, shared=shared
            )
            try:
                if self.checks_shapes:  # which also compiles every kernel for this width
                    check_sampling(sampler, self.device, vocab)
            except Exception as error:
                if not shared:
                    raise
                logger.warning("The sampler failed its check", exc_info=error)
                self.warn(
                    f"each row is sampled by one program, which is slower ({describe(error)})"
                )
                sampler.shared = False
                check_sampling(sampler, self.device, vocab)
            sampler.shared = self.unanimous(sampler.shared)
        return self._samplers[vocab]

    def _load(self, *parts: Weight, alternate: bool = False) -> Tensor:
        """Stack `parts` on the device, or `alternate` their rows, with no copy on the host."""
        rows = [len(part) for part in parts]
        try:
            whole = torch.empty(
                sum(rows), *parts[0].shape[1:], dtype=self.dtype, device=self.device
            )
        except torch.OutOfMemoryError as error:
            raise StartupError(f"the weights do not fit in the memory of {self.device}") from error
        targets = whole.unflatten(0, (-1, len(parts))).unbind(1) if alternate else whole.split(rows)
        for target, part in zip(targets, parts, strict=True):
            target.copy_(dequantize(part).detach())
        return whole

    def _load_bias(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else self._load(bias)
