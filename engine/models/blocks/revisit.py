"""Runs a block again in one pass through the model, with the same weights and other caches."""

from collections.abc import Collection
from dataclasses import replace

from torch import Tensor

from headrace.engine.models.blocks.base import Block, ForwardContext


class _OwnCache(Block):
    """Asks for a cache like another block's."""

    def __init__(self, like: Block) -> None:
        self.cache_spec, self.attention_width = like.cache_spec, like.attention_width

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x


class Revisit(Block):
    """It states the block's cost and caches again, but not its weights."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._inner: Collection[Block] = [each for _, each in block.named_blocks()]
        self._cached = [each for each in self._inner if each.cache_spec]
        self.children = [_OwnCache(each) for each in self._cached]

    @property
    def multiplies(self) -> int:
        return sum(each.multiplies for each in self._inner)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        pairs = zip(self._cached, self.children, strict=True)
        caches = {block: context.caches[own] for block, own in pairs}
        return self._block.forward(x, replace(context, caches=caches))
