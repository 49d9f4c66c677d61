"""How blocks are put together, and how their branches join the residual stream."""

from torch import Tensor

from headrace.engine.models.blocks.base import Block, ForwardContext
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig


class Chain(Block):
    """Its blocks, one after another."""

    def __init__(self, *blocks: Block) -> None:
        self.children = blocks

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        for block in self.children:
            x = block.forward(x, context)
        return x


class Residual(Chain):
    """Adds its chain's result to the stream."""

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.add(x, super().forward(x, context))


class Sum(Block):
    """Adds up what its blocks make of one input."""

    def __init__(self, *blocks: Block) -> None:
        self.children = blocks

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        first, *others = self.children
        total = first.forward(x, context)
        for block in others:
            total = context.ops.add(total, block.forward(x, context))
        return total


def pre_norm_layer(
    config: ModelConfig, mixer: Block, mlp: Block, eps: float | None = None
) -> list[Block]:
    """Llama's layer, around any two blocks."""
    return [
        Residual(RMSNorm(config, "input_layernorm", eps=eps), mixer),
        Residual(RMSNorm(config, "post_attention_layernorm", eps=eps), mlp),
    ]
