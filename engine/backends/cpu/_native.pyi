"""The compiled extension; see csrc/module.cpp. A bad shape or index raises ValueError."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

from headrace.engine.backends.batch import Floats, Ints
from headrace.engine.backends.sampling import Adjustment

HAS_OPENMP: bool
PAGE: int
NO_VALUE: int

def instruction_sets() -> list[str]: ...

class Format(Enum):
    float32 = 0
    bfloat16 = 1
    int8 = 2
    mxfp4 = 3
    integer_slabs = 4
    widened_slabs = 5

class Code(Enum):
    bits4 = 0
    bits5 = 1
    bits6 = 2
    bits8 = 3
    bits2 = 4
    bits3 = 5
    codebook5 = 6
    codebook8 = 7
    grid4 = 8
    grid8 = 9
    fp8 = 10
    bfloat16 = 11
    float32 = 12

class Epilogue(Enum):
    none = 0
    silu = 2
    gelu_tanh = 3
    clamped_swiglu = 4
    softcapped_swiglu = 5

class Activation(Enum):
    silu = 0
    gelu_tanh = 1
    sigmoid = 2
    relu2 = 3
    tanh = 4

class Weights:
    def embed(self, ids: Ints, scale: float, result: Floats) -> None: ...

class WeightList:
    def __init__(self, each: Sequence[Weights], /) -> None: ...

# The layers of csrc/operations.h. An empty array stands for a weight that is not there.
class Norm:
    def __init__(self, weight: Floats, eps: float, /) -> None: ...

class Router:
    def __init__(
        self,
        chosen: int,
        renormalize: bool,
        sigmoid: bool,
        eps: float,
        groups: int,
        chosen_groups: int,
        choice_bias: Floats,
        scales: Floats,
        /,
    ) -> None: ...

class Experts:
    def __init__(self, up: WeightList, down: WeightList, ungated: Activation | None) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        window: int,
        query_norm: Norm,
        key_norm: Norm,
        learned_sinks: Floats,
        two_way: bool,
        /,
    ) -> None: ...

class Clip:
    def __init__(
        self, heads: int, limit: float, weight: Floats, alpha: float, floor: int, /
    ) -> None: ...

class DepthQueries:
    def __init__(self, weight: Floats, eps: float, /) -> None: ...

class RelativeBias:
    def __init__(self, count: int, profiles: Floats, /) -> None: ...

class LatentHeads:
    def __init__(self, heads: int, latent_dim: int, rope_dim: int, scale: float, /) -> None: ...

class CacheLayer:
    def __init__(self, cache: Cache, index: int, group: int, /) -> None: ...

class Convolution:
    def __init__(self, taps: int, weight: Floats, bias: Floats, silu: bool, /) -> None: ...

class SelectiveScan:
    def __init__(
        self,
        heads: int,
        head_dim: int,
        groups: int,
        state_dim: int,
        decay_rate: Floats,
        step_bias: Floats,
        skip: Floats,
        least_step: float,
        most_step: float,
        /,
    ) -> None: ...

class GatedDelta:
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        convolution: Convolution,
        decay_rate: Floats,
        step_bias: Floats,
        norm: Norm,
        gate: Activation,
        /,
    ) -> None: ...

class Indexer:
    def __init__(
        self, heads: int, dim: int, ratio: int, chosen: int, query_norm: Norm, key_norm: Norm, /
    ) -> None: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int, openmp: bool, /) -> None: ...
    def pack(
        self, format: Format, parts: Sequence[NDArray[Any]], bias: Floats | None, epilogue: Epilogue
    ) -> Weights: ...
    def sample(
        self,
        logits: Floats,
        params: NDArray[Any],
        adjustments: dict[int, Adjustment],
        table: Floats,
    ) -> None: ...
    def take_profile(self) -> dict[str, float]: ...

def pack_slabs(
    machine: Machine,
    format: Format,
    stacks: Sequence[Sequence[object]],
    inputs: int,
    order: Ints,
    bias: Floats,
    epilogue: Epilogue,
    /,
) -> Weights: ...

class LayerShape:
    def __init__(self, heads: int, dim: int, latent: bool, /) -> None: ...
    def token_bytes(self, format: Format, /) -> int: ...

class LayerPlace:
    def __init__(self, shape: LayerShape, start: int, /) -> None: ...

class Cache:
    def __init__(
        self,
        machine: Machine,
        format: Format,
        layers: Sequence[LayerPlace],
        token_bytes: int,
        blocks: int,
        block_size: int,
        /,
    ) -> None: ...
    def copy_block(self, source: int, target: int, /) -> None: ...
    def copy_slot(self, slot: int, source_layer: int, target_layer: int, /) -> None: ...
    def view(self) -> NDArray[Any]: ...  # uint8 [blocks, bytes]: the cache's own memory

class Batch:
    def __init__(
        self,
        positions: Ints,
        rotary: Ints,
        slots: Ints,
        starts: Ints,
        block_tables: Ints,
        sinks: Ints,
        windows: Ints,
        dropped: Ints,
        /,
    ) -> None: ...
    def set_image_places(self, places: Ints, /) -> None: ...
    def set_states(self, slots: Ints, saves: Ints, /) -> None: ...

class LoraBank:
    def __init__(self, machine: Machine, format: Format, slots: int, /) -> None: ...
    def select(self, slots: Ints | None) -> None: ...

class LoraSlots:
    def __init__(
        self, bank: LoraBank, inputs: int, widths: Sequence[int], gated: bool, /
    ) -> None: ...
    def load(
        self, slot: int, parts: Sequence[tuple[NDArray[Any], NDArray[Any], float] | None], /
    ) -> None: ...

class Program:
    def __init__(self, machine: Machine, /) -> None: ...
    def input(self, width: int, /) -> int: ...
    def columns(self, x: int, start: int, stop: int, /) -> int: ...
    def concat(self, parts: Sequence[int], /) -> int: ...
    def add(self, x: int, y: int, /) -> int: ...
    def multiply(self, x: int, y: int, /) -> int: ...
    def scale(self, x: int, factor: float, /) -> int: ...
    def activate(self, x: int, activation: Activation, /) -> int: ...
    def norm(self, x: int, norm: Norm, groups: int, onto: int, /) -> int: ...
    def turns(self, frequencies: Sequence[float], scale: float, axes: Sequence[int], /) -> int: ...
    def scale_by_position(self, x: int, beta: float, period: int, /) -> int: ...
    def linear(self, x: int, weights: Weights, lora: LoraSlots | None, onto: int) -> int: ...
    def grouped_linear(self, x: int, weights: WeightList, /) -> int: ...
    def route(self, logits: int, router: Router, /) -> int: ...
    def mix_experts(self, x: int, routes: int, experts: Experts, onto: int, /) -> int: ...
    def store(
        self, keys: int, values: int, turns: int, attention: Attention, layer: CacheLayer, /
    ) -> None: ...
    def attend(
        self, queries: int, turns: int, attention: Attention, layer: CacheLayer, /
    ) -> int: ...
    def store_latent(
        self, latent: int, key: int, turns: int, heads: LatentHeads, layer: CacheLayer, /
    ) -> None: ...
    def attend_latent(
        self, latent: int, rope: int, turns: int, heads: LatentHeads, layer: CacheLayer, /
    ) -> int: ...
    def store_index(self, key: int, turns: int, indexer: Indexer, layer: CacheLayer, /) -> None: ...
    def choose_groups(self, x: int, turns: int, indexer: Indexer, layer: CacheLayer, /) -> int: ...
    def attend_groups(
        self, x: int, groups: int, ratio: int, turns: int, heads: Attention, layer: CacheLayer, /
    ) -> int: ...
    def attend_relative(
        self,
        queries: int,
        mixes: int,
        sinks: int,
        turns: int,
        heads: Attention,
        bias: RelativeBias,
        layer: CacheLayer,
        /,
    ) -> int: ...
    def clip(self, x: int, clip: Clip, /) -> int: ...
    def mix_depths(self, earlier: int, x: int, queries: DepthQueries, /) -> int: ...
    def mix_streams(self, x: int, gates: int, streams: int, /) -> int: ...
    def add_to_streams(self, x: int, branch: int, gates: int, /) -> int: ...
    def gate_by_match(self, value: int, keys: int, queries: int, /) -> int: ...
    def convolve(self, x: int, taps: int, convolution: Convolution, states: Floats) -> int: ...
    def selective_scan(self, x: int, steps: int, scan: SelectiveScan, states: Floats) -> int: ...
    def gated_delta(self, x: int, delta: GatedDelta, states: Floats) -> int: ...
    def width(self, value: int, /) -> int: ...
    def finish(self, results: Sequence[int], /) -> None: ...
    def run(self, arrays: Sequence[Floats], batches: Sequence[Batch]) -> None: ...
