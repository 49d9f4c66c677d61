"""The dense feed-forward block."""

from collections.abc import Sequence

from torch import Tensor

from headrace.engine.backends.layers import Activation
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, side_by_side
from headrace.engine.models.weights import Weights

_UNGATED = ("relu2",)


class MLP(Block):
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))). Ranks share its width."""

    def __init__(
        self,
        config: ModelConfig,
        name: str = "mlp",
        width: int | None = None,
        *,
        inputs: Sequence[str] = ("gate_proj", "up_proj"),
        output: str = "down_proj",
        activation: Activation | None = None,
    ) -> None:
        """A single module for `inputs` has the gate above up, unless the activation has no gate."""
        hidden, width = config.hidden_size, width or config.size("intermediate_size")
        self.name, self._inputs, self._output = name, inputs, output
        self.activation = activation or config.activation
        self._is_gated = self.activation not in _UNGATED
        own = config.shard.neurons(width)
        parts = 2 if self._is_gated and len(inputs) == 1 else 1
        first = Matrix(parts * width, hidden, side_by_side(*[(width, own)] * parts))
        self.parameters = dict.fromkeys(inputs, first) | {
            output: Matrix(hidden, width, columns=own)
        }

    def load(self, weights: Weights) -> None:
        if self._is_gated:
            self.up = weights.gated_linear(self.activation, *self._inputs)
        else:
            self.up = weights.linear(*self._inputs)
        self.down = weights.linear(self._output)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.all_reduce(self.partial_sum(x, context))

    def partial_sum(self, x: Tensor, context: ForwardContext) -> Tensor:
        """This rank's term of the result."""
        ops = context.ops
        if self._is_gated:
            return ops.linear(ops.gated_linear(x, self.up), self.down)
        return ops.linear(ops.activate(ops.linear(x, self.up), self.activation), self.down)
