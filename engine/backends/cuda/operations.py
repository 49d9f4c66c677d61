"""The seam's operations, as Triton kernels and cuBLAS calls on the device's default stream.

Sums, products and joins that no fusion takes are left to torch, whose kernels for them treat
each element alone.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.engine.backends.base import Backend
from headrace.engine.backends.cuda.attention import PagedAttention, rotated_part
from headrace.engine.backends.cuda.experts import DeviceRouter, StackedExperts
from headrace.engine.backends.cuda.host_experts import HostExperts, Sent
from headrace.engine.backends.cuda.kernels.activation import activate, scale_by_position
from headrace.engine.backends.cuda.kernels.convolution import convolve
from headrace.engine.backends.cuda.kernels.delta import gated_delta
from headrace.engine.backends.cuda.kernels.experts import mix
from headrace.engine.backends.cuda.kernels.grouped import StackedGroups, grouped_linear
from headrace.engine.backends.cuda.kernels.indexer import choose_groups, store_index, with_turns
from headrace.engine.backends.cuda.kernels.norm import ResidualAdd, clip_heads, rms_norm
from headrace.engine.backends.cuda.kernels.packed import PackedLinear, packed_linear
from headrace.engine.backends.cuda.kernels.routing import Listing, list_pairs, route
from headrace.engine.backends.cuda.kernels.rows import aligned_rows
from headrace.engine.backends.cuda.kernels.scan import selective_scan
from headrace.engine.backends.cuda.kernels.streams import (
    add_to_streams,
    gate_by_match,
    mix_depths,
    mix_streams,
)
from headrace.engine.backends.cuda.lora import adapted
from headrace.engine.backends.cuda.paths import Paths
from headrace.engine.backends.cuda.shape_check import checked
from headrace.engine.backends.cuda.staging import DeviceBatch, StateTables
from headrace.engine.backends.cuda.tile_choice import TileChooser
from headrace.engine.backends.cuda.tunables import ExpertsTunable, PackedTunable
from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.layers import (
    Activation,
    Attention,
    Clip,
    Convolution,
    DepthQueries,
    GatedDelta,
    GroupedLinear,
    Indexer,
    LatentHeads,
    Linear,
    Norm,
    PackedExperts,
    PackedRouter,
    RelativeBias,
    Rope,
    SelectiveScan,
)
from headrace.engine.backends.operations import StagedBatch
from headrace.engine.backends.reference.backend import DenseLinear
from headrace.engine.backends.reference.sparse import index_keys

_INTERPRETER_PROCESSORS = 16


class CudaOperations(Backend):
    """Methods with "and" in their names do the work of several, and fusions.py calls for them."""

    checks_shapes = False  # prove the kernels again on each of a model's own shapes

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype, paths: Paths
    ) -> None:
        self.paths = paths
        self.device = device
        self.is_gpu = device.type == "cuda"
        self.dtype = self.activation_dtype = dtype
        self.cache_dtype = cache_dtype
        self.instruction_set, processors = "interpreter", _INTERPRETER_PROCESSORS
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.instruction_set = f"sm_{properties.major}{properties.minor}"
            processors = properties.multi_processor_count
        self.tiles = TileChooser(self)
        self.attention = PagedAttention(self.tiles, dtype, processors)
        self.checked_shapes: set[object] = set()  # see `checked`

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings += (warning,)

    @checked
    def scale_by_position(self, x: Tensor, beta: float, period: int, batch: StagedBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        return scale_by_position(x, beta, period, batch.groups[0].tokens)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(x, activation)

    def activate_and_multiply(self, x: Tensor, activation: Activation, factor: Tensor) -> Tensor:
        return activate(x, activation, factor)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, norm)

    def add_and_norm(
        self, residual: Tensor, branch: Tensor, branch_norm: Norm | None, norm: Norm, in_place: bool
    ) -> tuple[Tensor, Tensor]:
        """residual + branch_norm(branch), and its norm. `in_place` may overwrite the residual."""
        total, dtype = residual, torch.promote_types(residual.dtype, branch.dtype)
        if not (in_place and residual.dtype == dtype and residual.is_contiguous()):
            total = residual.new_empty(residual.shape, dtype=dtype)
        return total, self._norm(branch, norm, ResidualAdd(residual, branch_norm, total))

    @checked
    def clip(self, x: Tensor, clip: Clip, batch: StagedBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        return clip_heads(x, clip, batch.groups[0].tokens, self.dtype)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        if isinstance(weight, PackedLinear):
            y = self._multiply_packed(x, weight.ungated, self.dtype)
        else:
            assert isinstance(weight, DenseLinear)
            y = F.linear(x.to(self.dtype), weight.weight, weight.bias)
        return adapted(y, x, weight)

    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        assert isinstance(weight, DenseLinear | PackedLinear) and weight.activation is not None
        gate, up = self.linear(x, weight).chunk(2, dim=-1)
        return activate(gate, weight.activation, up)

    @checked
    def grouped_linear(self, x: Tensor, weight: GroupedLinear) -> Tensor:
        assert isinstance(weight, StackedGroups)
        return grouped_linear(x, weight)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        if isinstance(head, PackedLinear):
            return adapted(self._multiply_packed(hidden, head, torch.float32), hidden, head)
        assert isinstance(head, DenseLinear)
        hidden = hidden.to(self.dtype)
        if hidden.is_cuda and self.dtype != torch.float32:
            logits = torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
        else:  # only CUDA has a matmul that widens its result
            logits = torch.mm(hidden.float(), head.weight.T.float())
        return adapted(logits if head.bias is None else logits.add_(head.bias), hidden, head)

    def route(self, x: Tensor, router: PackedRouter) -> Tensor:
        return self._route(x, router)

    def mix_experts(self, x: Tensor, routes: Tensor, experts: PackedExperts) -> Tensor:
        if isinstance(experts, HostExperts):
            return experts.mix(x, routes)
        return self._mix(x, routes, list_pairs(routes, experts.count), experts)

    def send_to_host(self, x: Tensor, routes: Tensor, experts: HostExperts) -> Sent:
        return experts.send(x, routes)

    def collect_from_host(self, sent: Sent, experts: HostExperts) -> Tensor:
        return experts.collect(sent)

    def route_and_mix(
        self, routed: Tensor, router: PackedRouter, x: Tensor, experts: PackedExperts
    ) -> tuple[Tensor, Tensor]:
        """The routes of `routed`, and the experts' sum for `x`."""
        if router.experts != experts.count:
            raise ValueError(f"the router has {router.experts} experts, not {experts.count}")
        listing = Listing.empty(experts.count, len(routed), self.device)
        routes = self._route(routed, router, listing)
        return routes, self._mix(x, routes, listing, experts)

    def store(
        self,
        keys: Tensor,
        values: Tensor,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> None:
        self.attention.store((keys, values), attention, cache, batch)

    def attend(
        self, queries: Tensor, attention: Attention, cache: CacheLayer, batch: StagedBatch
    ) -> Tensor:
        return self.attention.attend(queries, attention, cache, batch)

    @checked
    def attend_relative(
        self,
        queries: Tensor,
        mixes: Tensor,
        sinks: Tensor,
        attention: Attention,
        bias: RelativeBias,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return self.attention.attend(
            queries, attention, cache, batch, relative=(mixes, sinks, bias)
        )

    def store_and_attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return self.attention.attend(queries, attention, cache, batch, new=(keys, values))

    @checked
    def store_latent(
        self, latent: Tensor, key: Tensor, heads: LatentHeads, cache: CacheLayer, batch: StagedBatch
    ) -> None:
        self.attention.store((key, latent), rotated_part(heads), cache, batch)

    @checked
    def attend_latent(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        heads: LatentHeads,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return self.attention.attend(
            rope_queries, rotated_part(heads), cache, batch, latent_queries=latent_queries
        )

    @checked
    def mix_streams(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        return mix_streams(x, gates, streams, self.dtype)

    @checked
    def add_to_streams(self, x: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
        return add_to_streams(x, branch, gates)

    @checked
    def mix_depths(self, earlier: Tensor, x: Tensor, queries: DepthQueries) -> Tensor:
        return mix_depths(earlier, x, queries)

    @checked
    def gate_by_match(self, value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        return gate_by_match(value, keys, queries)

    @checked
    def with_turns(self, x: Tensor, rope: Rope, batch: StagedBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        return with_turns(x, rope, batch.groups[0])

    @checked
    def store_index(
        self, key: Tensor, turns: Tensor, indexer: Indexer, cache: CacheLayer, batch: StagedBatch
    ) -> None:
        assert isinstance(batch, DeviceBatch)
        store_index(key, turns, indexer, index_keys(cache, indexer), batch.groups[cache.group])

    def choose_groups(
        self,
        queries: Tensor,
        turns: Tensor,
        indexer: Indexer,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        keys, tables = index_keys(cache, indexer), batch.groups[cache.group]
        return choose_groups(queries, turns, indexer, keys, tables, batch.block_tables)

    def attend_groups(
        self,
        queries: Tensor,
        groups: Tensor,
        ratio: int,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return self.attention.attend_groups(queries, groups, ratio, attention, cache, batch)

    @checked
    def convolve(
        self, x: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return convolve(x, None, convolution, states, _state_tables(batch), self.dtype)

    @checked
    def convolve_dynamic(
        self, x: Tensor, taps: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return convolve(x, taps, convolution, states, _state_tables(batch), self.dtype)

    @checked
    def selective_scan(
        self, x: Tensor, steps: Tensor, scan: SelectiveScan, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        # Float32, since a norm has yet to bring it into float16's range.
        return selective_scan(x, steps, scan, states, _state_tables(batch), torch.float32)

    @checked
    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return gated_delta(projected, delta, states, _state_tables(batch), self.dtype)

    def _norm(self, x: Tensor, norm: Norm, add: ResidualAdd | None = None) -> Tensor:
        return rms_norm(x, norm, self.dtype, add)

    def _multiply_packed(self, x: Tensor, linear: PackedLinear, dtype: torch.dtype) -> Tensor:
        rows = aligned_rows(x, self.dtype)
        key = (linear.name, linear.layouts, linear.activation, linear.bias is None, dtype)
        tile = self.tiles.tile(key, lambda: PackedTunable(linear, self.dtype, dtype), len(rows))
        return packed_linear(rows, linear, tile, dtype).view(*x.shape[:-1], linear.outputs)

    def _route(self, x: Tensor, router: PackedRouter, listing: Listing | None = None) -> Tensor:
        assert isinstance(router, DeviceRouter)
        return route(self.logits(x, router.logits), router.rule, listing)

    def _mix(self, x: Tensor, routes: Tensor, listing: Listing, experts: PackedExperts) -> Tensor:
        assert isinstance(experts, StackedExperts)
        chosen = routes.shape[1] // 2
        rows = -(-len(x) * chosen // experts.count)  # of an expert, on average
        key = (experts.name,)
        tile = self.tiles.tile(key, lambda: ExpertsTunable(experts, chosen, self.dtype), rows)
        x = aligned_rows(x, self.dtype)
        return mix(x, routes, listing, experts.gate_up, experts.down, tile)


def _state_tables(batch: StagedBatch) -> StateTables:
    assert isinstance(batch, DeviceBatch) and batch.states is not None
    return batch.states
