"""The backend's operations, as Triton kernels and cuBLAS calls on the device's default stream.

This is the whole of `--no-batch-invariant`. `invariant.py` replaces its matmuls and attention.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend, CacheShape, DrawTokens, Experts
from headrace.engine.backends.batch import Batch, Floats
from headrace.engine.backends.cuda import transfer
from headrace.engine.backends.cuda.experts import StackedExperts
from headrace.engine.backends.cuda.graphs import GraphedStack, decode_buckets, mixed_buckets
from headrace.engine.backends.cuda.kernels.activation import gated_activation, sigmoid_gate
from headrace.engine.backends.cuda.kernels.attention import LARGEST_HEAD, paged_attention
from headrace.engine.backends.cuda.kernels.delta import gated_delta
from headrace.engine.backends.cuda.kernels.experts import mix
from headrace.engine.backends.cuda.kernels.norm import rms_norm
from headrace.engine.backends.cuda.kernels.packed import PackedLinear, packed_linear, packed_rows
from headrace.engine.backends.cuda.kernels.rotary import rotate_and_store
from headrace.engine.backends.cuda.loading import CheckedLoader
from headrace.engine.backends.cuda.lora import DeviceBank, slots_in_use
from headrace.engine.backends.cuda.memory import profile_memory
from headrace.engine.backends.cuda.paths import Paths, describe
from headrace.engine.backends.cuda.sampler import GraphedDraw, Sampler
from headrace.engine.backends.cuda.saved_tiles import SavedTiles
from headrace.engine.backends.cuda.self_check import check_delta_layer, check_sampling
from headrace.engine.backends.cuda.staging import DeviceBatch, Tiles, stage_batch
from headrace.engine.backends.cuda.tiles import ROWS, Ladder, Tile, rung
from headrace.engine.backends.cuda.tunables import ExpertsTunable, PackedTunable, Tunable
from headrace.engine.backends.kv_cache import KVCache
from headrace.engine.backends.layers import (
    Activation,
    Attention,
    Expert,
    GatedDelta,
    Linear,
    Norm,
    Router,
)
from headrace.engine.backends.lora import LoraBank
from headrace.engine.backends.operations import Stack, StagedBatch
from headrace.engine.backends.quantized import Weight, dequantize
from headrace.engine.backends.reference.backend import DenseLinear
from headrace.engine.backends.reference.cache import DenseCache
from headrace.engine.backends.reference.fp8 import cache_dtype
from headrace.engine.backends.sampling import SamplingBatch
from headrace.engine.errors import StartupError
from headrace.engine.options import EngineOptions

logger = logging.getLogger("headrace")

_Choice = TypeVar("_Choice")

_SEQUENCES, _TOKENS = 256, 8192  # the engine's default limits on a GPU
_PROGRAMS_PER_PROCESSOR = 4  # attention splits its keys until it has about this many
_INTERPRETER_PROCESSORS = 16


class DeviceCache(DenseCache):
    def copy_layers(self, slots: Sequence[int], sources: range, targets: range) -> None:
        # Indexing with a list would make the host wait for the device.
        (index,) = transfer.upload([np.array(slots, np.int32)], self.data.device).parts
        # As bytes, since torch cannot index_copy_ FP8.
        by_slot, index = self.data.view(torch.uint8).flatten(2, 3), index.long()
        for source, target in zip(sources, targets, strict=True):
            by_slot[target].index_copy_(1, index, by_slot[source].index_select(1, index))


class CudaBackend(Backend):
    """Also takes the CPU as its device, under TRITON_INTERPRET=1: that is how CI tests it."""

    name = "cuda"
    overlaps = True
    checks_shapes = False  # prove the kernels again on each of a model's own shapes

    def __init__(
        self, device: torch.device, dtype: torch.dtype, options: EngineOptions, paths: Paths
    ) -> None:
        self.paths = paths
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.dtype = self.activation_dtype = dtype
        self._utilization = options.gpu_memory_utilization
        self._cache_dtype = cache_dtype(dtype, options)
        self._fp8 = options.quantization == "fp8"
        self._lora: DeviceBank | None = None
        self._loader = CheckedLoader(self)
        self.saved = SavedTiles()
        self.tunables: dict[str, Tunable] = {}  # those met, by the name of their saved tiles
        self._tiles: dict[tuple[object, ...], Ladder] = {}
        self._checked_deltas: set[tuple[int, ...]] = set()  # by their sizes
        self._samplers: dict[int, Sampler] = {}  # by the width of the logits
        self._sequences = sequences = options.max_num_seqs or _SEQUENCES
        self._buckets = [] if paths.graphs == "none" else decode_buckets(sequences)
        if paths.graphs == "mixed":
            mixed = mixed_buckets(sequences, options.max_num_batched_tokens or _TOKENS)
            self._buckets = sorted(
                self._buckets + mixed, key=lambda b: (b.tokens, b.chunks, b.decodes)
            )
        drafts = options.num_speculative_tokens if options.speculative or options.draft_model else 0
        self._most_draws = sequences * (1 + drafts)
        self.instruction_set, processors = "interpreter", _INTERPRETER_PROCESSORS
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.instruction_set = f"sm_{properties.major}{properties.minor}"
            processors = properties.multi_processor_count
        # How far the keys are split depends on the batch, and changes the order of a sum.
        self._wanted_programs = _PROGRAMS_PER_PROCESSOR * processors

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings += (warning,)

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

    def pack_experts(
        self, router: Router, experts: Sequence[Expert], activation: Activation
    ) -> Experts:
        return self._loader.pack_experts(router, experts, activation, fp8=self._fp8)

    def allocate_cache(self, shape: CacheShape, blocks: int, block_size: int) -> KVCache:
        if shape.layers and shape.head_dim > LARGEST_HEAD:
            raise StartupError(
                f"the cuda backend takes heads of up to {LARGEST_HEAD} dimensions, and this model's"
                f" have {shape.head_dim}: choose the reference backend"
            )
        size = (shape.layers, 2, blocks, block_size, shape.kv_heads, shape.head_dim)
        return DeviceCache(torch.empty(size, dtype=self._cache_dtype, device=self.device))

    def token_bytes(self, shape: CacheShape) -> int:
        return super().token_bytes(shape) // self.dtype.itemsize * self._cache_dtype.itemsize

    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        self._lora = DeviceBank(self.device, self.dtype, slots, rank, tokens)
        return self._lora

    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        return stage_batch(batch, previous, self.device, self._buckets)

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        if isinstance(table, PackedLinear):
            rows = packed_rows(table, token_ids)
        else:
            assert isinstance(table, DenseLinear)
            rows = F.embedding(token_ids, table.weight).float()
        return rows if scale == 1 else rows.mul_(scale)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, norm)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        if isinstance(weight, PackedLinear):
            y = self._multiply_packed(x, weight.ungated, self.dtype)
        else:
            assert isinstance(weight, DenseLinear)
            y = F.linear(x.to(self.dtype), weight.weight, weight.bias)
        if lora := slots_in_use(weight):
            lora.add_to(y, x)
        return y

    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        assert isinstance(weight, DenseLinear | PackedLinear) and weight.activation is not None
        return gated_activation(self.linear(x, weight), weight.activation)

    def project_residual(
        self, x: Tensor, weight: Linear, residual: Tensor, norm: Norm, branch_norm: Norm | None
    ) -> Tensor:
        return self._norm(self.linear(x, weight), norm, residual, branch_norm)

    def mix_experts(self, x: Tensor, experts: Experts, residual: Tensor, norm: Norm) -> Tensor:
        assert isinstance(experts, StackedExperts)
        x = x.to(self.dtype)
        rows = -(-len(x) * experts.chosen // experts.router.outputs)  # of an expert, on average
        tile = self._tile((experts.name,), lambda: ExpertsTunable(experts, self.dtype), rows)
        logits = self.logits(x, experts.router)
        mixed = mix(x, logits, experts.gate_up, experts.down, experts, tile)
        return self._norm(mixed, norm, residual)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: KVCache,
        cache_layer: int,
        batch: StagedBatch,
    ) -> Tensor:
        assert isinstance(cache, DeviceCache) and isinstance(batch, DeviceBatch)
        number, layer = divmod(cache_layer, cache.layers)
        group, (keys, values) = batch.groups[number], cache.data[layer]
        _check_shapes(qkv, attention, keys, batch)
        queries = rotate_and_store(qkv, attention, keys, values, group.tokens, self.dtype)
        out = torch.empty_like(queries[0]).flatten(1)
        for tiles in group.tiles:
            self._attend_tiles(queries, keys, values, out, tiles, batch.block_tables, attention)
        return out

    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, layer: int, batch: StagedBatch
    ) -> Tensor:
        assert isinstance(batch, DeviceBatch) and batch.states is not None
        sizes = (delta.key_heads, delta.value_heads, delta.key_dim, delta.value_dim)
        if self.checks_shapes and sizes not in self._checked_deltas:
            self._checked_deltas.add(sizes)  # first, since the check comes back here
            check_delta_layer(self, sizes)
        return gated_delta(projected, delta, states[:, layer], batch.states, self.dtype)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return sigmoid_gate(x, gates)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        if isinstance(head, PackedLinear):
            return self._multiply_packed(hidden, head, torch.float32)
        assert isinstance(head, DenseLinear)
        hidden = hidden.to(self.dtype)
        if hidden.is_cuda and self.dtype != torch.float32:
            logits = torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
        else:  # only CUDA has a matmul that widens its result
            logits = torch.mm(hidden.float(), head.weight.T.float())
        return logits if head.bias is None else logits.add_(head.bias)

    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        return self._sampler(logits.shape[1])(logits, rows, previous)

    def compile(self, stack: Stack) -> Stack:
        if not self._buckets:
            return stack
        graphed = partial(GraphedStack, stack, self._buckets, self.warn, self.unanimous)
        return self._lora.either(graphed) if self._lora else graphed()

    def compile_draw(self, head: Callable[[Tensor], Tensor]) -> DrawTokens:
        if self.paths.graphs != "mixed":
            return super().compile_draw(head)
        return GraphedDraw(head, self._sampler, self._most_draws, self.warn, self.unanimous)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Floats]]:
        return transfer.download(tensors)

    def cache_budget(self, largest_step: Callable[[], None]) -> tuple[int, int]:
        if self.device.type != "cuda":
            return super().cache_budget(largest_step)
        return profile_memory(self.device, largest_step).cache_budget(self._utilization)

    def _norm(
        self, x: Tensor, norm: Norm, residual: Tensor | None = None, branch_norm: Norm | None = None
    ) -> Tensor:
        return rms_norm(x, norm, self.dtype, residual, branch_norm)

    def _multiply_packed(self, x: Tensor, linear: PackedLinear, dtype: torch.dtype) -> Tensor:
        rows = x.to(self.dtype).reshape(-1, x.shape[-1])
        key = (linear.name, linear.layouts, linear.activation, linear.bias is None, dtype)
        tile = self._tile(key, lambda: PackedTunable(linear, self.dtype, dtype), len(rows))
        return packed_linear(rows, linear, tile, dtype).view(*x.shape[:-1], linear.outputs)

    def _tile(self, key: tuple[object, ...], make: Callable[[], Tunable], rows: int) -> Tile:
        """The tiles for a `key` are settled on first meeting it, in start-up's trial steps."""
        if (ladder := self._tiles.get(key)) is None:
            own = make()
            self.tunables[own.name] = own
            choices = self.saved.matmuls.get(own.name), own.shipped, (own.plain,) * len(ROWS)
            ladder = self._first_that_agrees(f"the matmul {own.name}", *choices, own.check)
            self._tiles[key] = ladder
        return ladder[rung(rows)]

    def _first_that_agrees(
        self,
        subject: str,
        saved: _Choice | None,
        shipped: _Choice,
        plain: _Choice,
        check: Callable[[_Choice], None],
    ) -> _Choice:
        """The check also compiles every tile, so that no request waits for one."""
        if self.paths.kernels == "one tile":
            return plain
        if not self.checks_shapes:
            return saved or shipped
        for choice, loss in (
            (saved, "its tuned tiles are not used"),
            (shipped, "it runs on one tile"),
        ):
            if choice is None:
                continue
            try:
                check(choice)
                return choice
            except Exception as error:  # also a tile that does not compile, or fit
                logger.warning("The tiles of %s failed their check", subject, exc_info=error)
                self.warn(f"{subject} failed its check, so {loss} ({describe(error)})")
        return plain

    def _attend_tiles(
        self,
        queries: tuple[Tensor, Tensor],
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        tiles: Tiles,
        block_tables: Tensor,
        attention: Attention,
    ) -> None:
        wanted = self._wanted_programs
        paged_attention(queries, keys, values, out, tiles, block_tables, attention, wanted)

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


def _check_shapes(qkv: Tensor, attention: Attention, keys: Tensor, batch: DeviceBatch) -> None:
    """The kernels trust these shapes, and a wrong one would write outside a tensor."""
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_dim
    pairs = len(attention.rope.frequencies) if attention.rope else 0
    norms = (attention.query_norm, attention.key_norm)
    rows = len(batch.host.token_ids) or batch.rows  # a graph is recorded on padding alone
    if (
        qkv.shape != (rows, (heads + 2 * kv_heads) * size)
        or keys.shape[2:] != (kv_heads, size)
        or heads % kv_heads
        or 2 * pairs > size
        or (attention.sinks is not None and attention.sinks.shape != (heads,))
        or any(norm.weight.shape != (size,) for norm in norms if norm)
    ):
        raise ValueError(
            f"attention with {heads} and {kv_heads} heads of size {size} does not fit its norms,"
            f" its rotation, qkv {tuple(qkv.shape)} or the cache {tuple(keys.shape)}"
        )
