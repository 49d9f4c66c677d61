"""Writes the seam's operations into a native program, and runs it. See csrc/program.h."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.engine.backends.cpu import _native
from headrace.engine.backends.cpu._native import NO_VALUE
from headrace.engine.backends.cpu.arrays import flat_floats, rows
from headrace.engine.backends.cpu.cache import PagedCache
from headrace.engine.backends.cpu.lora import CpuSlots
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


@dataclass(eq=False)
class CpuLinear(Linear):
    native: _native.Weights


@dataclass(eq=False)
class CpuGroupedLinear(GroupedLinear):
    native: _native.WeightList


@dataclass(eq=False)
class CpuRouter(PackedRouter):
    logits: _native.Weights
    rule: _native.Router


@dataclass(eq=False)
class CpuExperts(PackedExperts):
    native: _native.Experts


@dataclass(eq=False)
class CpuBatch(StagedBatch):
    native: list[_native.Batch]  # for each cache group


class Program:
    """Has the methods of `Operations`, on the numbers of values in place of tensors.

    No batch is known until `run`, so what stands in its place is ignored. Where there is an `onto`,
    the result can be added to that value in place.
    """

    def __init__(self, machine: _native.Machine, inputs: Sequence[Tensor]) -> None:
        self._native = _native.Program(machine)
        self.inputs = [self._native.input(tensor.shape[-1]) for tensor in inputs]
        self._result_widths: list[int] = []
        self._turns: dict[tuple[float, ...], int] = {}  # by all the numbers of a `Rope`

    def finish(self, results: Sequence[int]) -> None:
        self._native.finish(results)
        self._result_widths = [self._native.width(result) for result in results]

    def run(self, inputs: Sequence[Tensor], batch: StagedBatch | None) -> list[Tensor]:
        assert batch is None or isinstance(batch, CpuBatch)
        arrays, shape = [rows(tensor) for tensor in inputs], inputs[0].shape[:-1]
        results = [np.empty((len(arrays[0]), width), np.float32) for width in self._result_widths]
        self._native.run(arrays + results, batch.native if batch else [])
        return [torch.from_numpy(result.reshape(*shape, result.shape[1])) for result in results]

    def columns(self, x: int, start: int, stop: int) -> int:
        return self._native.columns(x, start, stop)

    def concat(self, *parts: int) -> int:
        return self._native.concat(parts)

    def add(self, x: int, y: int) -> int:
        return self._native.add(x, y)

    def multiply(self, x: int, y: int) -> int:
        return self._native.multiply(x, y)

    def scale(self, x: int, factor: float) -> int:
        return self._native.scale(x, factor)

    def scale_by_position(self, x: int, beta: float, period: int, batch: object) -> int:
        return self._native.scale_by_position(x, beta, period)

    def activate(self, x: int, activation: Activation) -> int:
        return self._native.activate(x, native_activation(activation))

    def norm(self, x: int, norm: Norm, onto: int = NO_VALUE) -> int:
        return self._native.norm(x, _norm(norm), norm.groups, onto)

    def clip(self, x: int, clip: Clip, batch: object) -> int:
        native = _native.Clip(
            clip.heads, clip.limit, flat_floats(clip.weight), clip.alpha, clip.floor
        )
        return self._native.clip(x, native)

    def linear(self, x: int, weight: Linear, onto: int = NO_VALUE) -> int:
        assert isinstance(weight, CpuLinear)
        lora = weight.lora.native if isinstance(weight.lora, CpuSlots) else None
        return self._native.linear(x, weight.native, lora, onto)

    gated_linear = linear  # packed weights carry their gate

    def grouped_linear(self, x: int, weight: GroupedLinear) -> int:
        assert isinstance(weight, CpuGroupedLinear)
        return self._native.grouped_linear(x, weight.native)

    def route(self, x: int, router: PackedRouter) -> int:
        assert isinstance(router, CpuRouter)
        logits = self._native.linear(x, router.logits, None, NO_VALUE)
        return self._native.route(logits, router.rule)

    def mix_experts(self, x: int, routes: int, experts: PackedExperts, onto: int = NO_VALUE) -> int:
        assert isinstance(experts, CpuExperts)
        return self._native.mix_experts(x, routes, experts.native, onto)

    def store(
        self, keys: int, values: int, attention: Attention, cache: CacheLayer, batch: object
    ) -> None:
        turns = self._turns_of(attention.rope)
        self._native.store(keys, values, turns, _attention(attention), _layer(cache))

    def attend(self, queries: int, attention: Attention, cache: CacheLayer, batch: object) -> int:
        turns = self._turns_of(attention.rope)
        return self._native.attend(queries, turns, _attention(attention), _layer(cache))

    def attend_relative(
        self,
        queries: int,
        mixes: int,
        sinks: int,
        attention: Attention,
        bias: RelativeBias,
        cache: CacheLayer,
        batch: object,
    ) -> int:
        inputs = (queries, mixes, sinks, self._turns_of(attention.rope))
        native = _native.RelativeBias(len(bias.profiles), flat_floats(bias.profiles))
        return self._native.attend_relative(*inputs, _attention(attention), native, _layer(cache))

    def store_latent(
        self, latent: int, key: int, heads: LatentHeads, cache: CacheLayer, batch: object
    ) -> None:
        turns = self._turns_of(heads.rope)
        self._native.store_latent(latent, key, turns, _latent_heads(heads), _layer(cache))

    def attend_latent(
        self, latent: int, rope: int, heads: LatentHeads, cache: CacheLayer, batch: object
    ) -> int:
        turns = self._turns_of(heads.rope)
        return self._native.attend_latent(latent, rope, turns, _latent_heads(heads), _layer(cache))

    def mix_streams(self, x: int, gates: int, streams: int) -> int:
        return self._native.mix_streams(x, gates, streams)

    def add_to_streams(self, x: int, branch: int, gates: int) -> int:
        return self._native.add_to_streams(x, branch, gates)

    def mix_depths(self, earlier: int, x: int, queries: DepthQueries) -> int:
        native = _native.DepthQueries(flat_floats(queries.weight), queries.eps)
        return self._native.mix_depths(earlier, x, native)

    def gate_by_match(self, value: int, keys: int, queries: int) -> int:
        return self._native.gate_by_match(value, keys, queries)

    def with_turns(self, x: int, rope: Rope, batch: object) -> int:
        return self.concat(x, self.columns(self._turns_of(rope), 0, 2 * len(rope.frequencies)))

    def store_index(
        self, key: int, turns: int, indexer: Indexer, cache: CacheLayer, batch: object
    ) -> None:
        self._native.store_index(key, turns, _indexer(indexer), _layer(cache))

    def choose_groups(
        self, queries: int, turns: int, indexer: Indexer, cache: CacheLayer, batch: object
    ) -> int:
        return self._native.choose_groups(queries, turns, _indexer(indexer), _layer(cache))

    def attend_groups(
        self,
        queries: int,
        groups: int,
        ratio: int,
        attention: Attention,
        cache: CacheLayer,
        batch: object,
    ) -> int:
        turns, heads = self._turns_of(attention.rope), _attention(attention)
        return self._native.attend_groups(queries, groups, ratio, turns, heads, _layer(cache))

    def convolve(self, x: int, convolution: Convolution, states: Tensor, batch: object) -> int:
        return self._native.convolve(x, NO_VALUE, _convolution(convolution), states.numpy())

    def convolve_dynamic(
        self, x: int, taps: int, convolution: Convolution, states: Tensor, batch: object
    ) -> int:
        return self._native.convolve(x, taps, _convolution(convolution), states.numpy())

    def selective_scan(
        self, x: int, steps: int, scan: SelectiveScan, states: Tensor, batch: object
    ) -> int:
        sizes = (scan.heads, scan.head_dim, scan.groups, scan.state_dim)
        rate, bias, skip = map(flat_floats, (scan.decay_rate, scan.step_bias, scan.skip))
        native = _native.SelectiveScan(*sizes, rate, bias, skip, *scan.step_limits)
        return self._native.selective_scan(x, steps, native, states.numpy())

    def gated_delta(self, x: int, delta: GatedDelta, states: Tensor, batch: object) -> int:
        sizes = (delta.key_heads, delta.value_heads, delta.key_dim, delta.value_dim)
        convolution = _convolution(Convolution(delta.convolution, silu=True))
        rate, bias = map(flat_floats, (delta.decay_rate, delta.step_bias))
        gate = native_activation(delta.gate)
        native = _native.GatedDelta(*sizes, convolution, rate, bias, _norm(delta.norm), gate)
        return self._native.gated_delta(x, native, states.numpy())

    def _turns_of(self, rope: Rope | None) -> int:
        """The value that holds the tokens' cosines and sines, which are worked out only once."""
        if rope is None or not (frequencies := rope.frequencies.tolist()):
            return NO_VALUE
        axes = [0] * len(frequencies) if rope.axes is None else rope.axes.tolist()
        if (key := (rope.scale, *frequencies, *axes)) not in self._turns:
            self._turns[key] = self._native.turns(frequencies, rope.scale, axes)
        return self._turns[key]


def native_activation(activation: Activation) -> _native.Activation:
    if activation not in _native.Activation.__members__:
        raise ValueError(f"{activation} needs a gate")
    return _native.Activation[activation]


def _norm(norm: Norm | None) -> _native.Norm:
    return _native.Norm(flat_floats(norm.weight if norm else None), norm.eps if norm else 0)


def _attention(spec: Attention) -> _native.Attention:
    sizes = (spec.heads, spec.kv_heads, spec.head_dim)
    norms = (_norm(spec.query_norm), _norm(spec.key_norm))
    sinks = flat_floats(spec.sinks)
    return _native.Attention(*sizes, spec.scale, spec.window, *norms, sinks, spec.two_way)


def _latent_heads(spec: LatentHeads) -> _native.LatentHeads:
    return _native.LatentHeads(spec.heads, spec.latent_dim, spec.rope_dim, spec.scale)


def _indexer(spec: Indexer) -> _native.Indexer:
    sizes = (spec.heads, spec.dim, spec.ratio, spec.chosen)
    return _native.Indexer(*sizes, _norm(spec.query_norm), _norm(spec.key_norm))


def _layer(layer: CacheLayer) -> _native.CacheLayer:
    assert isinstance(layer.cache, PagedCache)
    return _native.CacheLayer(layer.cache.native, layer.index, layer.group)


def _convolution(spec: Convolution) -> _native.Convolution:
    weight, bias = flat_floats(spec.weight), flat_floats(spec.bias)
    return _native.Convolution(len(spec.weight), weight, bias, spec.silu)
