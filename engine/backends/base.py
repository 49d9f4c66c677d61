"""The seam: the operations that models are written against and that each backend implements.

Shapes: T tokens, H hidden size, N outputs and K inputs of a linear, V vocabulary. The residual
stream and logits are float32. Other activations have a float type of the backend's choosing,
and every operation accepts float32 as well as what any other returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch, Floats, Ints
from headrace.engine.backends.lora import LoraBank, LoraSlots
from headrace.engine.backends.memory import available_memory
from headrace.engine.backends.quantized import Weight
from headrace.engine.backends.sampling import SamplingBatch

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
"""The last is for gpt-oss's experts: g * sigmoid(1.702 g) * (u + 1), with g <= 7 and |u| <= 7."""

CONVOLUTION_TAPS = 4  # of a gated delta layer
_CPU_CACHE_BYTES = 4 << 30


@dataclass(eq=False)
class Linear:
    """A weight in its backend's layout. Backends subclass this; only they look inside."""

    inputs: int
    outputs: int
    lora: LoraSlots | None = field(default=None, kw_only=True)  # set before any `compile`


@dataclass(frozen=True, eq=False)
class Router:
    """Sends a token to the experts with the largest logits, weighted by their softmax."""

    weight: Tensor  # [E, H]; never quantized, since a small error here changes the choice
    bias: Tensor | None
    chosen: int  # experts for each token; a tie goes to the lower number
    renormalize: bool  # the softmax is over the chosen, not over all


@dataclass(frozen=True, eq=False)
class Expert:
    """One MLP's weights: as `pack` takes them, or packed as `mxfp4` describes, which they stay."""

    gate: Weight  # [N, H]
    up: Weight  # [N, H]
    down: Weight  # [H, N]
    gate_up_bias: Tensor | None = None  # [2N]: gate's, then up's
    down_bias: Tensor | None = None


@dataclass(eq=False)
class Experts:
    """A router and its experts, in their backend's layout. Backends subclass this."""

    chosen: int
    renormalize: bool


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm: x / sqrt(mean(x * x) + eps) * weight."""

    weight: Tensor  # float32, on the device
    eps: float


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates dimension i with i + R of each head, for i below R, with angles taken in float64."""

    frequencies: Tensor  # float64 [R], on the device; 2R may be less than the head size
    scale: float = 1.0  # multiplies cos and sin


@dataclass(frozen=True, eq=False)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int = 0  # the layer's own sliding window; 0: none
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None
    # Learned, unlike a sequence's sink tokens: one more score in each softmax, with no value.
    sinks: Tensor | None = None  # float32 [heads], on the device; `scale` does not apply


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """A recurrent layer in attention's place. A value head keeps a matrix S [key_dim, value_dim].

    A token's inputs are q, k, v and z for each head, and then its numbers b and a. The first three
    pass through a causal convolution and SiLU; q and k, which neighbouring value heads share, are
    then scaled to length 1. With S at 0 before the first token:

        S *= exp(-decay_rate * softplus(a + step_bias))
        S += k (v - S'k)' * sigmoid(b)
        result = norm(S'q / sqrt(key_dim)) * silu(z)
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # Float32, on the device.
    convolution: Tensor  # [CONVOLUTION_TAPS, channels], the oldest tap first
    decay_rate: Tensor  # [value_heads]
    step_bias: Tensor  # [value_heads]
    norm: Norm  # per head

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def inputs(self) -> int:
        return self.channels + self.outputs + 2 * self.value_heads

    @property
    def matrix_size(self) -> int:
        return self.outputs * self.key_dim

    @property
    def state_size(self) -> int:
        """Floats: the matrices, and then the convolution's latest inputs."""
        return self.matrix_size + (CONVOLUTION_TAPS - 1) * self.channels


@dataclass(frozen=True)
class CacheShape:
    """A cache layer holds the keys and values of one layer, or of one pass of a looped layer."""

    layers: int
    kv_heads: int
    head_dim: int


class KVCache(ABC):
    """Paged keys and values, in a layout of the backend's choosing."""

    block_size: int
    layers: int

    @abstractmethod
    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole blocks in every layer, pair by pair in order."""

    @abstractmethod
    def copy_layers(self, slots: Sequence[int], sources: range, targets: range) -> None:
        """Copy the given tokens from each source layer to its target layer."""

    def block_views(self) -> list[Tensor]:
        """All of the cache's memory, as uint8 views whose first dimension is the block."""
        raise NotImplementedError(f"the blocks of a {type(self).__name__} cannot be exported")


@dataclass(eq=False)
class StagedBatch:
    """A batch on the device. Backends subclass this to add what their kernels need."""

    host: Batch
    token_ids: Tensor  # [T] integers, pending tokens resolved


Stack = Callable[[Tensor, StagedBatch], Tensor]
"""Float32 residual [T, H], which it may overwrite, to final hidden states [T, H]."""

DrawTokens = Callable[[Tensor, SamplingBatch, Tensor | None], Tensor]
"""`Backend.sample`, but from final hidden states [R, H] in place of logits."""


class Backend(ABC):
    name: str
    instruction_set: str
    device: torch.device
    dtype: torch.dtype  # of weights and cache
    activation_dtype: torch.dtype  # of what `norm` and `project_residual` return
    block_multiple = 1  # the block size must be a multiple of this
    is_gpu = False  # sets the default limits
    overlaps = False  # operations return before they finish, so steps can be prepared ahead
    warnings: tuple[str, ...] = ()  # why a faster path was passed over; shown when ready
    # Whether this is true on every rank. A fallback that changes a step's collectives asks first.
    unanimous: Callable[[bool], bool] = bool

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None, *, lookup: bool = False) -> Linear:
        """Take over a weight [N, K], float or quantized. With `lookup`, `embed` may read it."""

    @abstractmethod
    def pack_gated(
        self, gate: Weight, up: Weight, activation: Activation, bias: Tensor | None = None
    ) -> Linear:
        """Pack two weights [N, K] for `gated_linear`; `bias` [2N] is gate's, then up's."""

    @abstractmethod
    def pack_experts(
        self, router: Router, experts: Sequence[Expert], activation: Activation
    ) -> Experts:
        """Take over experts of one shape, one for each of the router's outputs."""

    @abstractmethod
    def allocate_cache(self, shape: CacheShape, blocks: int, block_size: int) -> KVCache: ...

    @abstractmethod
    def stage(self, batch: Batch, previous: Tensor | None = None) -> StagedBatch:
        """Move a batch to the device, taking pending tokens from the `previous` draws.

        The result is good until the next call.
        """

    @abstractmethod
    def embed(self, table: Linear, token_ids: Tensor, scale: float = 1.0) -> Tensor:
        """Rows of `table` times `scale`, as a fresh float32 [T, K]."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        """[T, K] to [T, N], with the bias."""

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        """activation(gate(x)) * up(x)."""

    @abstractmethod
    def project_residual(
        self, x: Tensor, weight: Linear, residual: Tensor, norm: Norm, branch_norm: Norm | None
    ) -> Tensor:
        """Add branch_norm(linear(x)) to `residual` in place, and return norm(residual).

        One operation, so that the add can fuse with the matmul or with the norm.
        """

    @abstractmethod
    def mix_experts(self, x: Tensor, experts: Experts, residual: Tensor, norm: Norm) -> Tensor:
        """Add each token's weighted experts to `residual` in place, and return norm(residual).

        Only chosen experts are read, and a token's result does not depend on the others.
        """

    @abstractmethod
    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: KVCache,
        cache_layer: int,
        batch: StagedBatch,
    ) -> Tensor:
        """Norm and rotate, store all K and V, then attend. `qkv` may be overwritten.

        [T, (heads + 2 * kv_heads) * head_dim] to [T, heads * head_dim]. The query at position p
        sees the key at j <= p from p - j away, if that is less than the sequence's window. A
        sink is seen whatever the window, by a query rotated at min(p, sinks + window - 1), and
        from that far. The layer's own window then hides every key at least as far as it is long.
        `cache_layer` counts on through the batch's cache groups: see `CacheLayout`.
        What a query does not see must not reach its result, even if it is NaN.
        """

    @abstractmethod
    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, layer: int, batch: StagedBatch
    ) -> Tensor:
        """[T, inputs] to [T, outputs], taking each sequence's state through its tokens.

        `states` is float32 [slots, layers, state_size], in a layout of the backend's choosing.
        `Batch.states` and `Batch.saves` name the slots.
        """

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x [T, N] * sigmoid(gates [T, N] or [T, 1]). `x` may be overwritten."""

    @abstractmethod
    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """[R, H] to float32 [R, V]."""

    @abstractmethod
    def sample(self, logits: Tensor, rows: SamplingBatch, previous: Tensor | None = None) -> Tensor:
        """A fresh table as `SamplerOutput` reads it, on the device. `logits` is left as it is."""

    @abstractmethod
    def lora_bank(self, slots: int, rank: int, tokens: int) -> LoraBank:
        """Room for so many adapters of up to this rank, in steps of up to so many tokens."""

    def compile(self, stack: Stack) -> Stack:
        """Record `stack`, which calls only this backend's operations, to replay it in one call.

        What the replay returns is good until its next call.
        """
        return stack

    def compile_draw(self, head: Callable[[Tensor], Tensor]) -> DrawTokens:
        """Join the sampler to `head`, a pure function from hidden states to logits."""
        return lambda hidden, rows, previous: self.sample(head(hidden), rows, previous)

    def upload(self, indices: Ints) -> Tensor:
        """Indices to the device as int64, without waiting for it."""
        tensor = torch.from_numpy(indices.astype("int64"))
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def store_rows(self, table: Tensor, indices: Ints, rows: Tensor) -> None:
        """table[indices] = rows, in the table's type."""
        table.index_copy_(0, self.upload(indices), rows.to(table.dtype))

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Floats]]:
        """Start copying float32 tensors to the host; the function returned waits for them."""
        return lambda: [tensor.cpu().numpy() for tensor in tensors]

    def token_bytes(self, shape: CacheShape) -> int:
        """What one token takes in a cache of this shape."""
        return 2 * shape.layers * shape.kv_heads * shape.head_dim * self.dtype.itemsize

    def cache_budget(self, largest_step: Callable[[], None]) -> tuple[int, int]:
        """The bytes that the cache should take by default, and the most that it may take.

        `largest_step` runs the most demanding step, for a backend that must see its peak.
        """
        available = available_memory()
        return min(_CPU_CACHE_BYTES, available // 4), available * 9 // 10
