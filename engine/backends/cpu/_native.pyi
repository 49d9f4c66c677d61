"""The compiled extension; see csrc/module.cpp. A bad shape or index raises ValueError."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

from headrace.engine.backends.batch import Floats, Ints
from headrace.engine.backends.sampling import Adjustment

THREADED: bool
PAGE: int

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
    fp8 = 4
    bfloat16 = 5
    float32 = 6

class Epilogue(Enum):
    none = 0
    silu = 2
    gelu_tanh = 3
    clamped_swiglu = 4

class Norm:
    def __init__(self, weight: Floats, eps: float, /) -> None: ...

class Rope:
    def __init__(self, frequencies: Sequence[float], scale: float, /) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        window: int,
        rope: Rope | None,
        query_norm: Norm | None,
        key_norm: Norm | None,
        learned_sinks: Sequence[float],
    ) -> None: ...

class GatedDelta:
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        convolution: Sequence[float],
        decay_rate: Sequence[float],
        step_bias: Sequence[float],
        norm_weight: Sequence[float],
        norm_eps: float,
        /,
    ) -> None: ...

class Weights:
    def embed(self, ids: Ints, scale: float, result: Floats) -> None: ...

class Experts:
    def __init__(
        self,
        router: Weights,
        gate_up: Sequence[Weights],
        down: Sequence[Weights],
        chosen: int,
        renormalize: bool,
        /,
    ) -> None: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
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

class Cache:
    def __init__(
        self,
        machine: Machine,
        format: Format,
        layers: int,
        kv_heads: int,
        head_dim: int,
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
        slots: Ints,
        starts: Ints,
        block_tables: Ints,
        sinks: Ints,
        windows: Ints,
        dropped: Ints,
        /,
    ) -> None: ...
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
    def norm(self, x: int, norm: Norm, /) -> int: ...
    def linear(self, x: int, weights: Weights, lora: LoraSlots | None = None) -> int: ...
    def add_linear(
        self,
        x: int,
        weights: Weights,
        residual: int,
        branch: Norm | None,
        lora: LoraSlots | None = None,
    ) -> None: ...
    def add_experts(self, x: int, experts: Experts, residual: int, /) -> None: ...
    def attend(
        self, qkv: int, attention: Attention, cache: Cache, layer: int, group: int, /
    ) -> int: ...
    def gated_delta(self, x: int, delta: GatedDelta, states: Floats, layer: int) -> int: ...
    def sigmoid_gate(self, x: int, gates: int, /) -> int: ...
    def width(self, value: int, /) -> int: ...
    def finish(self, result: int, /) -> None: ...
    def run(self, arrays: Sequence[Floats], batches: Sequence[Batch]) -> None: ...
