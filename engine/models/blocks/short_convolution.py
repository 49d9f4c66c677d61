"""A gated convolution over the last few tokens, which takes attention's place in LFM2."""

from torch import Tensor

from headrace.engine.backends.layers import Convolution
from headrace.engine.cache.specs import RecurrentState
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Vector, side_by_side
from headrace.engine.models.weights import Weights


class ShortConvolution(Block):
    """C * convolution(B * x), where all three are projections. Ranks share its channels."""

    def __init__(self, config: ModelConfig, name: str, taps: int) -> None:
        shard, hidden = config.shard, config.hidden_size
        shard.require(hidden % shard.size == 0, f"{hidden} channels in its convolutions")
        self.name, self._channels, own = name, hidden // shard.size, shard.heads(hidden)
        self.cache_spec = RecurrentState((taps - 1) * self._channels)
        self.parameters = {
            "in_proj": Matrix(3 * hidden, hidden, side_by_side(*[(hidden, own)] * 3)),
            "conv.weight": Vector((hidden, 1, taps), (own,)),
            "conv.bias": Vector((hidden,), (own,), optional=True),
            "out_proj": Matrix(hidden, hidden, columns=own),
        }

    def load(self, weights: Weights) -> None:
        bias = weights.vector("conv.bias") if "conv.bias" in weights else None
        self._convolution = Convolution(weights.vector("conv.weight")[:, 0].T.contiguous(), bias)
        self._input, self._output = weights.linear("in_proj"), weights.linear("out_proj")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        b, c, x = context.split(ops.linear(x, self._input), *[self._channels] * 3)
        x = ops.convolve(ops.multiply(b, x), self._convolution, context.states(self), context.batch)
        return context.all_reduce(ops.linear(ops.multiply(x, c), self._output))
