"""The weights and settings that the backends' operations take. Shapes are as in operations.py."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from headrace.engine.backends.lora import LoraSlots
from headrace.engine.backends.quantized import Weight

Activation = Literal[
    "silu", "gelu_tanh", "sigmoid", "relu2", "tanh", "clamped_swiglu", "softcapped_swiglu"
]
"""A gated linear takes the first two or the last two, and `activate` any but the last two.

gpt-oss's experts are clamped: g * sigmoid(1.702 g) * (u + 1), with g <= 7 and |u| <= 7.
Inkling's are soft-capped: 4 tanh(g / 4) * sigmoid(g) * 25 tanh(u / 25).
"""

GATE_SOFTCAP, UP_SOFTCAP = 4.0, 25.0

CONVOLUTION_TAPS = 4  # of a gated delta layer


@dataclass(eq=False)
class Linear:
    """A weight in its backend's layout. Backends subclass this; only they look inside."""

    inputs: int
    outputs: int
    lora: LoraSlots | None = field(default=None, kw_only=True)  # set before any `compile`


@dataclass(eq=False)
class GroupedLinear:
    """A weight [N, K] for each of several heads, in its backend's layout."""

    groups: int
    inputs: int  # of one group
    outputs: int


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm: x / sqrt(mean(x * x) + eps) * weight."""

    weight: Tensor  # float32, on the device, as wide as the input
    eps: float
    groups: int = 1  # equal runs of columns, each with a mean of its own


@dataclass(frozen=True, eq=False)
class Clip:
    """Shortens each head of x * weight that is too long: by min(1, limit / (length + 1e-6)).

    The result is then multiplied by 1 + alpha * ln(max(1, (rotary position + 1) / floor)).
    """

    heads: int
    limit: float
    weight: Tensor | None = None  # float32, on the device, as wide as the input
    alpha: float = 0.0
    floor: int = 1


@dataclass(frozen=True, eq=False)
class DepthQueries:
    """Each attends to one token's states at several depths of the model.

    The states are RMS-normed without a gain, and serve as both keys and values. A score is
    query . state / sqrt(H).
    """

    weight: Tensor  # float32 [Q, H], on the device
    eps: float = 1e-6


@dataclass(frozen=True, eq=False)
class Router:
    """Chooses each token's experts, and weighs them. A tie goes to the lower number.

    An expert's score is the softmax or the sigmoid of its logit. The choice goes by the scores
    plus `choice_bias`, and the weights by the scores alone.
    """

    weight: Tensor  # [E, H]; never quantized, since a small error here changes the choice
    bias: Tensor | None  # [E], of the logits
    chosen: int  # experts for each token
    renormalize: bool  # the chosen scores are divided by their sum, plus `eps` for sigmoids
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    eps: float = 1e-20
    # The next three are for sigmoids only.
    choice_bias: Tensor | None = None  # [E]
    groups: int = 1  # equal runs of experts; a group is as good as the sum of its best two
    chosen_groups: int = 1  # the choice is among the experts of so many of the best groups
    scales: Tensor | None = None  # [E]; multiplies each expert's weight in the end


@dataclass(eq=False)
class PackedRouter:
    """A `Router` in its backend's layout."""

    experts: int
    chosen: int


@dataclass(frozen=True, eq=False)
class Expert:
    """One MLP's weights: as `pack` takes them, or packed as `mxfp4` describes, which they stay."""

    gate: Weight | None  # [N, H]; without one, the activation is applied to `up`
    up: Weight  # [N, H]
    down: Weight  # [H, N]
    gate_up_bias: Tensor | None = None  # gate's, if there is one, and then up's
    down_bias: Tensor | None = None


@dataclass(eq=False)
class PackedExperts:
    """A layer's experts in their backend's layout."""

    count: int


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates dimension i with i + R of each head, for i below R, with angles taken in float64."""

    frequencies: Tensor  # float64 [R], on the device; 2R may be less than the head size
    scale: float = 1.0  # multiplies cos and sin
    # Int32 [R], on the device. Where it is 1 or 2, the row or the column in `Batch.image_places`
    # is added to the token's rotary position for that frequency.
    axes: Tensor | None = None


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
    two_way: bool = False  # an image's tokens see its later ones too: see `Batch.image_places`


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """A query head adds a mix of these profiles to its scores, by the distance of each key.

    Attention's `scale` does not apply. Keys that are `extent` away or more get no bias.
    """

    profiles: Tensor  # float32 [P, extent], on the device


@dataclass(frozen=True, eq=False)
class LatentHeads:
    """Heads that all attend to one latent vector and one rotated key for each token.

    A head's score is scale * (q_latent . latent + rope(q_rope) . rope(key)), and its result is
    the weighted sum of the latent vectors themselves.
    """

    heads: int
    latent_dim: int
    rope_dim: int
    scale: float
    rope: Rope  # over all of `rope_dim`


@dataclass(frozen=True, eq=False)
class Indexer:
    """Chooses what each query of sparse attention sees, in groups of `ratio` consecutive tokens.

    A finished group has one key, which lies across its tokens' slots in a layer of latents that
    are `dim / ratio` wide. Its score is the sum over the heads of max(query . key, 0). Of the
    groups that end at the query or before it, the best are chosen, and a tie goes to the earlier.
    """

    heads: int
    dim: int
    ratio: int  # divides the block size
    chosen: int  # groups for each token
    query_norm: Norm  # per head, before the rotation
    key_norm: Norm


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution of each channel by itself, with zeros before a sequence's start."""

    # Float32, on the device.
    weight: Tensor  # [taps, channels], the oldest tap first; at least two taps
    bias: Tensor | None = None  # [channels]
    silu: bool = False  # applied to the result
    float32: bool = False  # the result has that type on every backend, as a residual stream needs

    @property
    def state_size(self) -> int:
        """Floats: the latest inputs."""
        return (len(self.weight) - 1) * self.weight.shape[1]


@dataclass(frozen=True, eq=False)
class SelectiveScan:
    """Mamba-2's recurrence. A head keeps a matrix S [head_dim, state_dim].

    A token's inputs are x for each head, and then B and C [state_dim] for each group of
    neighbouring heads. With S at 0 before the first token, and for each head's raw `step`:

        dt = softplus(step + step_bias)
        S = S * exp(-decay_rate * dt) + dt * x B'
        result = S C + skip * x
    """

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    # Float32 [heads], on the device.
    decay_rate: Tensor
    step_bias: Tensor
    skip: Tensor
    step_limits: tuple[float, float] = (0.0, float("inf"))  # dt is clamped to these

    @property
    def outputs(self) -> int:
        return self.heads * self.head_dim

    @property
    def inputs(self) -> int:
        return self.outputs + 2 * self.groups * self.state_dim

    @property
    def state_size(self) -> int:
        return self.outputs * self.state_dim


@dataclass(frozen=True, eq=False)
class GatedDelta:
    """A recurrent layer in attention's place. A value head keeps a matrix S [key_dim, value_dim].

    A token's inputs are q, k, v and z for each head, and then its numbers b and a. The first three
    pass through a causal convolution and SiLU; q and k, which neighbouring value heads share, are
    then scaled to length 1. With S at 0 before the first token:

        S *= exp(-decay_rate * softplus(a + step_bias))
        S += k (v - S'k)' * sigmoid(b)
        result = norm(S'q / sqrt(key_dim)) * gate(z)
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
    gate: Literal["silu", "sigmoid"] = "silu"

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
