"""The seam: the operations that models are written against and that each backend implements.

Shapes: T tokens, H hidden size, N outputs and K inputs of a linear, V vocabulary. The residual
stream and logits are float32. Other activations have a float type of the backend's choosing,
and every operation accepts float32 as well as what any other returns, views included.

No operation changes its arguments, other than a cache or a state, and a token's result never
depends on another sequence's tokens. Each does one thing: joining them is a backend's business.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.engine.backends.batch import Batch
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


@dataclass(eq=False)
class StagedBatch:
    """A batch on the device. Backends subclass this to add what their kernels need."""

    host: Batch
    token_ids: Tensor  # [T] integers, pending tokens resolved


class Operations(ABC):
    """All that a compiled stack may do with its tensors. Arguments are given by position."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A view of these columns."""
        return x[:, start:stop]

    def concat(self, *parts: Tensor) -> Tensor:
        """The parts' columns side by side."""
        return torch.cat(parts, dim=1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Float32 if either is. A branch joins the residual as `add(residual, branch)`."""
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """x [T, N] * y [T, N] or [T, 1]."""
        return x * y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    @abstractmethod
    def scale_by_position(self, x: Tensor, beta: float, period: int, batch: StagedBatch) -> Tensor:
        """x * (1 + beta * ln(1 + rotary position // period)), which keeps long contexts sharp."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def clip(self, x: Tensor, clip: Clip, batch: StagedBatch) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, weight: Linear) -> Tensor:
        """[T, K] to [T, N], with the bias."""

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Linear) -> Tensor:
        """activation(gate(x)) * up(x)."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: GroupedLinear) -> Tensor:
        """[T, groups * K] to [T, groups * N], each run of columns through its own weight."""

    @abstractmethod
    def route(self, x: Tensor, router: PackedRouter) -> Tensor:
        """Float32 [T, 2 * chosen]: the experts' numbers, the best first, and then their weights.

        Even a row of NaN gets distinct experts that exist.
        """

    @abstractmethod
    def mix_experts(self, x: Tensor, routes: Tensor, experts: PackedExperts) -> Tensor:
        """The weighted sum of each token's experts, as `route` chose them. No other is read."""

    @abstractmethod
    def store(
        self,
        keys: Tensor,
        values: Tensor,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> None:
        """Norm and rotate the keys, and write them and the values to the tokens' slots.

        Both are [T, kv_heads * head_dim].
        """

    @abstractmethod
    def attend(
        self, queries: Tensor, attention: Attention, cache: CacheLayer, batch: StagedBatch
    ) -> Tensor:
        """Norm and rotate the queries [T, heads * head_dim], and attend to what is stored.

        The query at position p sees the key at j <= p from p - j away, if that is less than the
        sequence's window. A sink is seen whatever the window, by a query that stands at
        min(p, sinks + window - 1), and from that far: its rotary position is moved back by as
        much. The layer's own window then hides every key at least as far as it is long.
        In a two-way layer a query also sees as far ahead as `Batch.image_places` says.
        What a query does not see must not reach its result, even if it is NaN.
        """

    @abstractmethod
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
        """As `attend`, with each head's own mix of the bias's profiles [T, heads * P].

        `sinks` [T, heads] takes the place of `Attention.sinks`. The layer must not be two-way.
        """

    @abstractmethod
    def store_latent(
        self,
        latent: Tensor,
        key: Tensor,
        heads: LatentHeads,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> None:
        """Rotate `key` [T, rope_dim], and write it and `latent` [T, latent_dim] to their slots."""

    @abstractmethod
    def attend_latent(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        heads: LatentHeads,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        """[T, heads * latent_dim] and [T, heads * rope_dim] to [T, heads * latent_dim].

        The second are rotated here. A query sees the tokens that it would in `attend`.
        """

    @abstractmethod
    def mix_streams(self, x: Tensor, gates: Tensor, streams: int) -> Tensor:
        """[T, streams * H] to [T, H]: the sum over the streams of x * sigmoid(gates)."""

    @abstractmethod
    def add_to_streams(self, x: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
        """Adds `branch` [T, H] times 2 sigmoid(gates [T, streams]) to each stream. Float32."""

    @abstractmethod
    def mix_depths(self, earlier: Tensor, x: Tensor, queries: DepthQueries) -> Tensor:
        """Float32 [T, Q * H]: each query's mix of the states `earlier` [T, n * H] and x [T, H]."""

    @abstractmethod
    def gate_by_match(self, value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        """`value` [T, H] for each stream, times the sigmoid of the signed square root of a match.

        That is key . query / sqrt(H), taken as no nearer to 0 than 1e-6 unless it is 0.
        """

    @abstractmethod
    def with_turns(self, x: Tensor, rope: Rope, batch: StagedBatch) -> Tensor:
        """[T, N] to [T, N + 2R]: behind each row, the cosines and then the sines of its token."""

    @abstractmethod
    def store_index(
        self, key: Tensor, turns: Tensor, indexer: Indexer, cache: CacheLayer, batch: StagedBatch
    ) -> None:
        """Norm `key` [T, dim], rotate it by `turns` [T, 2R], and store it if it ends a group."""

    @abstractmethod
    def choose_groups(
        self,
        queries: Tensor,
        turns: Tensor,
        indexer: Indexer,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        """Float32 [T, chosen]: the groups' numbers in rising order, and then -1 for any it lacks.

        The queries [T, heads * dim] are normed and rotated as the keys are.
        """

    @abstractmethod
    def attend_groups(
        self,
        queries: Tensor,
        groups: Tensor,
        ratio: int,
        attention: Attention,
        cache: CacheLayer,
        batch: StagedBatch,
    ) -> Tensor:
        """As `attend`, to what `choose_groups` chose and to the query's unfinished group.

        Neither the layer nor a sequence may have a window or sinks.
        """

    @abstractmethod
    def convolve(
        self, x: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        """[T, channels] to the same. `states` is as for `gated_delta`."""

    @abstractmethod
    def convolve_dynamic(
        self, x: Tensor, taps: Tensor, convolution: Convolution, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        """As `convolve`, with each token's own `taps` [T, heads * taps] added to the weight.

        A head is an equal run of channels. Its taps come newest first, unlike the weight's.
        """

    @abstractmethod
    def selective_scan(
        self, x: Tensor, steps: Tensor, scan: SelectiveScan, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        """[T, inputs] and raw steps [T, heads] to [T, outputs]. `states`: see `gated_delta`."""

    @abstractmethod
    def gated_delta(
        self, projected: Tensor, delta: GatedDelta, states: Tensor, batch: StagedBatch
    ) -> Tensor:
        """[T, inputs] to [T, outputs], taking each sequence's state through its tokens.

        `states` is a float32 view [slots, state_size], whose rows are contiguous and in a layout of
        the backend's choosing. `Batch.states` and `Batch.saves` name the slots. Where a chunk ends
        changes no bit.
        """

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all ranks. Only a model that is cut between ranks calls this or the next."""

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor:
        """[T, N] to [T, ranks * N]."""


Stack = Callable[[Operations, Tensor, StagedBatch], Tensor]
"""A model's layers, from float32 embeddings [T, width] to final hidden states [T, H]."""

CompiledStack = Callable[[Tensor, StagedBatch], Tensor]
"""A `Stack` on its backend. It may overwrite its input, and its result is good until next time."""
