"""The seam's operations on the native kernels. See docs/cpu.md.

Every tensor that Python sees is float32. Results are allocated by numpy, because torch lets go
of the GIL to allocate, and must then win it back from the event loop.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends import mxfp4
from headrace.engine.backends.base import Backend
from headrace.engine.backends.batch import Batch, Floats, Ints
from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu.arrays import flat_floats, floats, weight_array
from headrace.engine.backends.cpu.cache import PagedCache, layer_shape
from headrace.engine.backends.cpu.compiler import compile_stack
from headrace.engine.backends.cpu.lora import CpuBank
from headrace.engine.backends.cpu.program import (
    CpuBatch,
    CpuExperts,
    CpuGroupedLinear,
    CpuLinear,
    CpuRouter,
    Program,
    native_activation,
)
from headrace.engine.backends.cpu.slabs import pack_slabs
from headrace.engine.backends.kv_cache import CacheLayer, KVCache
from headrace.engine.backends.layers import (
    Activation,
    Attention,
    Clip,
    Convolution,
    DepthQueries,
    Expert,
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
    Router,
    SelectiveScan,
)
from headrace.engine.backends.lora import LoraBank
from headrace.engine.backends.operations import CompiledStack, Stack, StagedBatch
from headrace.engine.backends.quantized import QuantizedWeight, Weight
from headrace.engine.backends.sampling import SamplingBatch
from headrace.engine.cache.layout import CacheLayout
from headrace.engine.cache.specs import TokenSpec, Unpaged

_FORMATS = {torch.float32: _native.Format.float32, torch.bfloat16: _native.Format.bfloat16}
_NO_GATE = _native.Epilogue.none


class CpuBackend(Backend):
    name = "cpu"
    block_multiple = _native.PAGE

    def __init__(
        self,
        dtype: torch.dtype,
        instruction_set: str,
        threads: int,
        quantization: Literal["int8"] | None = None,
        openmp: bool = _native.HAS_OPENMP,
    ) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.instruction_set = instruction_set
        self.machine = _native.Machine(instruction_set, threads, openmp)
        self._weight_format = _native.Format.int8 if quantization else _FORMATS[dtype]

    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        return self._pack([weight], bias, _NO_GATE)

    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        return self._pack([gate, up], bias, _gate(activation))

    def pack_grouped(self, weights: Sequence[Weight]) -> GroupedLinear:
        native = _native.WeightList(self._pack_alike([([each], None) for each in weights]))
        outputs, inputs = mxfp4.shape_of(weights[0])
        return CpuGroupedLinear(len(weights), inputs, outputs, native)

    def pack_router(self, router: Router) -> PackedRouter:
        weight, bias = weight_array(router.weight), flat_floats(router.bias)
        rule = _native.Router(
            router.chosen,
            router.renormalize,
            router.scoring == "sigmoid",
            router.eps,
            router.groups,
            router.chosen_groups,
            flat_floats(router.choice_bias),
            flat_floats(router.scales),
        )
        logits = self.machine.pack(_FORMATS[self.dtype], [weight], bias, _NO_GATE)
        return CpuRouter(len(weight), router.chosen, logits, rule)

    def pack_experts(self, experts: Sequence[Expert], activation: Activation) -> PackedExperts:
        ungated = native_activation(activation) if experts[0].gate is None else None
        up = self._pack_alike(
            [([e.up] if e.gate is None else [e.gate, e.up], e.gate_up_bias) for e in experts],
            _gate(activation) if ungated is None else _NO_GATE,
        )
        down = self._pack_alike([([e.down], e.down_bias) for e in experts])
        native = _native.Experts(_native.WeightList(up), _native.WeightList(down), ungated)
        return CpuExperts(len(experts), native)

    def allocate_cache(self, layout: CacheLayout, blocks: int, block_size: int) -> KVCache:
        return PagedCache(self.machine, _FORMATS[self.dtype], layout, blocks, block_size)

    def token_bytes(self, spec: TokenSpec) -> int:
        if isinstance(spec, Unpaged):
            return spec.token_bytes
        return layer_shape(spec).token_bytes(_FORMATS[self.dtype])

    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        return CpuBank(self.machine, self.dtype, slots)

    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        windows = (batch.sinks, batch.windows, batch.dropped)
        native = [
            _native.Batch(batch.positions, batch.rotary, slots, batch.starts, tables, *windows)
            for slots, tables in zip(batch.slots, batch.block_tables, strict=True)
        ]
        if batch.image_places is not None:
            for group in native:
                group.set_image_places(batch.image_places.ravel())
        if batch.states is not None and batch.saves is not None:
            native[0].set_states(batch.states, batch.saves)
        return CpuBatch(batch, self.upload(batch.token_ids), native)

    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        assert isinstance(table, CpuLinear)
        result = np.empty((len(token_ids), table.inputs), np.float32)
        table.native.embed(token_ids.numpy().astype(np.int32), scale, result)
        return torch.from_numpy(result)

    def scale_by_position(self, x: Tensor, beta: float, period: int, batch: StagedBatch) -> Tensor:
        return self._apply(Program.scale_by_position, [x], beta, period, batch=batch)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return self._apply(Program.activate, [x], activation)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._apply(Program.norm, [x], norm)

    def clip(self, x: Tensor, clip: Clip, batch: StagedBatch) -> Tensor:
        return self._apply(Program.clip, [x], clip, batch=batch)

    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        return self._apply(Program.linear, [x], weight)

    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        return self._apply(Program.gated_linear, [x], weight)

    def grouped_linear(self, x: Tensor, weight: GroupedLinear) -> Tensor:
        return self._apply(Program.grouped_linear, [x], weight)

    def route(self, x: Tensor, router: PackedRouter) -> Tensor:
        return self._apply(Program.route, [x], router)

    def mix_experts(self, x: Tensor, routes: Tensor, experts: PackedExperts) -> Tensor:
        return self._apply(Program.mix_experts, [x, routes], experts)

    def store(
        self,
        keys: Tensor,
        values: Tensor,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> None:
        self._run(Program.store, [keys, values], attention, cache, batch=batch)

    def attend(
        self, queries: Tensor, attention: Attention, cache: CacheLayer, batch: StagedBatch
    ) -> Tensor:
        return self._apply(Program.attend, [queries], attention, cache, batch=batch)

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
        inputs = [queries, mixes, sinks]
        return self._apply(Program.attend_relative, inputs, attention, bias, cache, batch=batch)

    def store_latent(
        self, latent: Tensor, key: Tensor, heads: LatentHeads, cache: CacheLayer, batch: StagedBatch
    ) -> None:
        self._run(Program.store_latent, [latent, key], heads, cache, batch=batch)

    def attend_latent(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        heads: LatentHeads,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        queries = [latent_queries, rope_queries]
        return self._apply(Program.attend_latent, queries, heads, cache, batch=batch)

    def mix_streams(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        return self._apply(Program.mix_streams, [x, gates], streams)

    def add_to_streams(self, x: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
        return self._apply(Program.add_to_streams, [x, branch, gates])

    def mix_depths(self, earlier: Tensor, x: Tensor, queries: DepthQueries) -> Tensor:
        return self._apply(Program.mix_depths, [earlier, x], queries)

    def gate_by_match(self, value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        return self._apply(Program.gate_by_match, [value, keys, queries])

    def with_turns(self, x: Tensor, rope: Rope, batch: StagedBatch) -> Tensor:
        return self._apply(Program.with_turns, [x], rope, batch=batch)

    def store_index(
        self, key: Tensor, turns: Tensor, indexer: Indexer, cache: CacheLayer, batch: StagedBatch
    ) -> None:
        self._run(Program.store_index, [key, turns], indexer, cache, batch=batch)

    def choose_groups(
        self,
        queries: Tensor,
        turns: Tensor,
        indexer: Indexer,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        return self._apply(Program.choose_groups, [queries, turns], indexer, cache, batch=batch)

    def attend_groups(
        self,
        queries: Tensor,
        groups: Tensor,
        ratio: int,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        inputs = [queries, groups]
        return self._apply(Program.attend_groups, inputs, ratio, attention, cache, batch=batch)

    def convolve(
        self, x: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return self._apply(Program.convolve, [x], convolution, states, batch=batch)

    def convolve_dynamic(
        self, x: Tensor, taps: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return self._apply(Program.convolve_dynamic, [x, taps], convolution, states, batch=batch)

    def selective_scan(
        self, x: Tensor, steps: Tensor, scan: SelectiveScan, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return self._apply(Program.selective_scan, [x, steps], scan, states, batch=batch)

    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        return self._apply(Program.gated_delta, [projected], delta, states, batch=batch)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self.linear(hidden, head)

    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        table = np.empty((len(rows), rows.columns), np.float32)
        self.machine.sample(floats(logits), rows.params.view(np.uint8), rows.adjustments, table)
        return torch.from_numpy(table)

    def compile(self, stack: Stack) -> CompiledStack:
        return compile_stack(stack, self.machine, self)

    def store_rows(self, table: Tensor, indices: Ints, rows: Tensor) -> None:
        table.numpy()[indices] = floats(rows)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Floats]]:
        return lambda: [tensor.numpy() for tensor in tensors]

    def _pack(self, parts: list[Weight], bias: Tensor | None, epilogue: _native.Epilogue) -> Linear:
        outputs, inputs = mxfp4.shape_of(parts[0])
        return CpuLinear(inputs, outputs, *self._pack_alike([(parts, bias)], epilogue))

    def _pack_alike(
        self,
        linears: list[tuple[list[Weight], Tensor | None]],
        epilogue: _native.Epilogue = _NO_GATE,
    ) -> list[_native.Weights]:
        """Weights and their biases, all for one kernel."""
        each = [(parts, flat_floats(bias)) for parts, bias in linears]
        weights = [weight for parts, _ in each for weight in parts]
        if any(isinstance(weight, QuantizedWeight) for weight in weights):
            rounds = self._weight_format != _native.Format.float32
            return pack_slabs(self.machine, each, epilogue, self.dtype, round_activations=rounds)
        format = _native.Format.mxfp4 if any(map(mxfp4.is_packed, weights)) else self._weight_format
        return [
            self.machine.pack(format, [weight_array(part) for part in parts], bias, epilogue)
            for parts, bias in each
        ]

    def _apply(
        self,
        operation: Callable[..., int],
        inputs: list[Tensor],
        *settings: Any,
        batch: StagedBatch | None = None,
    ) -> Tensor:
        return self._run(operation, inputs, *settings, batch=batch)[0]

    def _run(
        self,
        operation: Callable[..., int | None],
        inputs: list[Tensor],
        *settings: Any,
        batch: StagedBatch | None = None,
    ) -> list[Tensor]:
        """Runs one of `Program`'s operations as a program of its own."""
        program = Program(self.machine, inputs)
        result = operation(program, *program.inputs, *settings, *([batch] if batch else []))
        program.finish([] if result is None else [result])
        return program.run(inputs, batch)


def _gate(activation: Activation) -> _native.Epilogue:
    if activation not in _native.Epilogue.__members__:
        raise ValueError(f"{activation} cannot be the activation of a gate")
    return _native.Epilogue[activation]
