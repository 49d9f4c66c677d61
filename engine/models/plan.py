"""A decoder as blocks that have no weights yet. Its size and its cost are known from that."""

import math
from collections.abc import Iterator, Sequence

from headrace.engine.cache.specs import CacheSpec
from headrace.engine.checkpoints.gguf.translation import ExpectedTensor
from headrace.engine.models.blocks.base import Block
from headrace.engine.models.blocks.embedding import Embedding, Head
from headrace.engine.models.blocks.norm import RMSNorm
from headrace.engine.models.config import ModelConfig
from headrace.engine.models.parameters import MappedRows, dotted


class DecoderPlan:
    """Each block of a layer takes the residual stream, and returns it."""

    def __init__(
        self,
        config: ModelConfig,
        layers: Sequence[Sequence[Block]],
        *,
        embedding: Embedding | None = None,
        final_norm: Block | None = None,
        head: Head | None = None,
    ) -> None:
        self.config = config
        self.embedding = embedding or Embedding(config)
        self.layers = layers
        self.final_norm = final_norm or RMSNorm(config, "norm")
        self.head = head or Head(config)

    def stack(self) -> list[Block]:
        """The outermost blocks, in the order in which they run."""
        return [self.embedding, *(b for layer in self.layers for b in layer), self.final_norm]

    def named_blocks(self) -> Iterator[tuple[str, Block]]:
        """All blocks, inner ones too, under the names that their weights start with."""
        yield from self.embedding.named_blocks()
        for index, layer in enumerate(self.layers):
            for block in layer:
                yield from block.named_blocks(f"layers.{index}")
        yield from self.final_norm.named_blocks()

    def cache_specs(self) -> dict[Block, CacheSpec]:
        return {block: block.cache_spec for _, block in self.named_blocks() if block.cache_spec}

    def tensors(self) -> list[ExpectedTensor]:
        """Every weight, as transformers names it in a checkpoint of the decoder alone."""
        declared = [
            tensor
            for at, block in self.named_blocks()
            for name, parameter in block.parameters.items()
            for tensor in parameter.tensors(dotted("model", at, name))
        ]
        return [*declared, self.head.tensor()]

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors() if not tensor.optional)

    @property
    def mapped_count(self) -> int:
        """How many of those parameters stay in their files."""
        declared = (each for _, block in self.named_blocks() for each in block.parameters.values())
        return sum(each.count * each.width for each in declared if isinstance(each, MappedRows))

    @property
    def multiplies(self) -> int:
        """For one token, without its attention to others and without the head."""
        return sum(block.multiplies for _, block in self.named_blocks())

    @property
    def attention_width(self) -> int:
        return sum(block.attention_width for _, block in self.named_blocks())
