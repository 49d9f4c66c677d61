"""A linear by itself."""

from torch import Tensor

from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.parameters import Matrix
from headrace.engine.models.weights import Weights


class Projection(Block):
    """Every rank has all of it."""

    def __init__(self, module: str, outputs: int, inputs: int) -> None:
        self.parameters = {module: Matrix(outputs, inputs)}

    def load(self, weights: Weights) -> None:
        self._linear = weights.linear(*self.parameters)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.linear(x, self._linear)
