"""A residual of several streams side by side, which branches read and write through gates."""

from torch import Tensor

from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Matrix, Parameter, dotted
from headrace.engine.models.weights import Weights

_DOWN, _UP, _INJECT = "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"


class StreamMixer(Block):
    """Takes a norm's place: the mean of the normed streams, under gates that depend on them all.

    Every rank has all of it.
    """

    parameters: dict[str, Parameter]

    def __init__(self, config: ModelConfig, modules: str) -> None:
        """`modules` is what the names of its weights start with."""
        self._streams, self._rank = config.size("hc_count"), config.size("hc_lowrank")
        self._width = width = self._streams * config.hidden_size
        # All that reads the normed streams would first divide by their number.
        name = dotted(modules, "hc_norm")
        self._norm = RMSNorm(config, name, width, groups=self._streams, divisor=self._streams)
        self._inputs, self._output = [dotted(modules, _DOWN)], dotted(modules, _UP)
        self.children = [self._norm]
        self.parameters = {
            self._inputs[0]: Matrix(self._rank, width),
            self._output: Matrix(width, self._rank),
        }

    def load(self, weights: Weights) -> None:
        self._down, self._up = weights.linear(*self._inputs), weights.linear(self._output)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.read(x, context)[0]

    def read(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The mix [T, H], and the result of the first linear."""
        ops = context.ops
        normed = self._norm.forward(x, context)
        narrow = ops.linear(normed, self._down)
        gates = ops.linear(ops.activate(ops.columns(narrow, 0, self._rank), "silu"), self._up)
        return ops.mix_streams(normed, gates, self._streams), narrow


class GatedResidual(StreamMixer):
    """Gives its branch the streams' mix, and adds the result to each under a gate of its own."""

    def __init__(self, config: ModelConfig, modules: str, branch: Block) -> None:
        super().__init__(config, modules)
        self._branch, self.children = branch, [*self.children, branch]
        self._inputs.append(dotted(modules, _INJECT))
        self.parameters[self._inputs[1]] = Matrix(self._streams, self._width)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        mixed, narrow = self.read(x, context)
        gates = context.ops.columns(narrow, self._rank, self._rank + self._streams)
        return context.ops.add_to_streams(x, self._branch.forward(mixed, context), gates)
