"""A short causal convolution that is added to its own input, which Inkling puts after linears."""

from torch import Tensor

from headrace.engine.backends.layers import Convolution
from headrace.engine.cache.specs import RecurrentState
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Vector
from headrace.engine.models.weights import Weights

_MOST_TAPS = 16  # that the native kernels take


class ResidualConvolution(Block):
    """(x + convolution(x)) / sqrt(taps + 1), of all `channels` or of this rank's `own`."""

    def __init__(
        self, config: ModelConfig, name: str, channels: int, own: slice | None = None
    ) -> None:
        self.name, self._own = name, own or slice(0, channels)
        self._taps = config.size("conv_kernel_size")
        if not 2 <= self._taps <= _MOST_TAPS:
            raise ValueError(f"conv_kernel_size must be from 2 to {_MOST_TAPS}")
        self._scale = (self._taps + 1) ** -0.5
        self.cache_spec = RecurrentState((self._taps - 1) * (self._own.stop - self._own.start))
        self.parameters = {"conv1d.weight": Vector((channels, 1, self._taps))}

    def load(self, weights: Weights) -> None:
        self._fold(weights.vector("conv1d.weight")[:, 0].T)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.convolve(x, self._convolution, context.states(self), context.batch)

    def after(self, x: Tensor, source: Tensor, context: ForwardContext) -> Tensor:
        """As `forward`, where x is a projection of `source`."""
        return self.forward(x, context)

    def _fold(self, weight: Tensor) -> None:
        """Takes the sum and the scale into the weight [taps, channels], the oldest tap first."""
        own = weight[:, self._own].contiguous()
        own[-1] += 1
        self._convolution = Convolution(own * self._scale, float32=True)


class DynamicConvolution(ResidualConvolution):
    """Each token adds taps of its own for each head, so the sum is over sqrt(2 * taps + 1)."""

    def __init__(self, config: ModelConfig, name: str, heads: int, head_dim: int) -> None:
        super().__init__(config, name, heads * head_dim, config.shard.heads(heads, head_dim))
        self._scale = (2 * self._taps + 1) ** -0.5
        own_taps = config.shard.heads(heads, self._taps)
        self.parameters = {
            "static_weight": Vector((self._taps, heads * head_dim)),  # the newest tap first
            "weight_proj": Matrix(heads * self._taps, config.hidden_size, (own_taps,)),
        }

    def load(self, weights: Weights) -> None:
        self._fold(weights.vector("static_weight").flip(0))
        self._projection = weights.linear("weight_proj")

    def after(self, x: Tensor, source: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        taps = ops.scale(ops.linear(source, self._projection), self._scale)
        return ops.convolve_dynamic(x, taps, self._convolution, context.states(self), context.batch)
