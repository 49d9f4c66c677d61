"""Block attention residuals: branches read a softmax over earlier blocks of layers, not a sum.

The stream between layers is the sum of the present block's branches. The sums of the finished
blocks lie side by side in a `BlockHistory`.
"""

from torch import Tensor

from headrace.engine.backends.layers import DepthQueries
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Vector
from headrace.engine.models.weights import Weights


class BlockHistory(Block):
    """Keeps the finished blocks' sums [T, n * H] in `ForwardContext.shared`."""

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Adds `x` as the latest, and returns them all."""
        shared = context.shared
        shared[self] = context.ops.concat(shared[self], x) if self in shared else x
        return shared[self]


class DepthMix(Block):
    """A mix of the history and the stream for each of its queries, side by side."""

    def __init__(
        self, config: ModelConfig, name: str, history: BlockHistory, queries: int = 1
    ) -> None:
        self.name, self._history, self._queries = name, history, queries
        shape = (config.hidden_size,) if queries == 1 else (queries, config.hidden_size)
        self.parameters = {"query": Vector(shape)}

    def load(self, weights: Weights) -> None:
        self._packed = DepthQueries(weights.vector("query").view(self._queries, -1))

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.mix_depths(context.shared[self._history], x, self._packed)
