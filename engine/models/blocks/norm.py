"""RMS norm."""

from torch import Tensor

from headrace.engine.backends.layers import Norm
from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import Vector
from headrace.engine.models.weights import Weights


class RMSNorm(Block):
    """Its gain is the stored weight plus the architecture's `norm_offset`, over `divisor`."""

    def __init__(
        self,
        config: ModelConfig,
        name: str,
        size: int | None = None,
        *,
        eps: float | None = None,
        repeats: int = 1,
        groups: int = 1,
        divisor: float = 1.0,
    ) -> None:
        """With `repeats`, the input is so many runs of `size`, which are normed one by one.

        With `groups`, `size` itself is so many such runs.
        """
        self.name, self._groups = name, repeats * groups
        self.parameters = {"weight": Vector((size or config.hidden_size,))}
        self.eps = float(config["rms_norm_eps"]) if eps is None else eps
        self._offset = config.get("norm_offset", 0.0)
        self._divisor = divisor
        self._repeats = repeats

    def load(self, weights: Weights) -> None:
        gain = (weights.vector("weight") + self._offset) / self._divisor
        self.norm = Norm(gain.repeat(self._repeats), self.eps, self._groups)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.norm(x, self.norm)
