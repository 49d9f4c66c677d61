"""What every block states about itself, and what it is given to run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from headrace.engine.backends.kv_cache import CacheLayer
from headrace.engine.backends.operations import Operations, StagedBatch
from headrace.engine.cache.specs import CacheSpec
from headrace.engine.models.base import LayerCache
from headrace.engine.models.parameters import Matrix, Parameter, dotted
from headrace.engine.models.weights import Weights


class Block(ABC):
    """A part of a model. It is built from the configuration alone, for one rank, and then loaded.

    Sizes in `parameters` and costs are the whole model's, and those in `cache_spec` this rank's.
    """

    name: str = ""  # what its weights' names start with, within those of the block around it
    parameters: Mapping[str, Parameter] = {}
    children: Sequence["Block"] = ()  # are loaded after it, each by itself
    unused: Sequence[str] = ()  # modules that checkpoints and adapters may have for nothing
    cache_spec: CacheSpec | None = None
    attention_width: int = 0  # half the multiplies for one query and one cached token

    def load(self, weights: Weights) -> None:  # noqa: B027 (some blocks have no weights)
        """Packs its `parameters`. Each linear that it takes from `weights` can have adapters."""

    @abstractmethod
    def forward(self, x: Tensor, context: "ForwardContext") -> Tensor:
        """Computes only through `context.ops`, so that any backend can record it."""

    @property
    def multiplies(self) -> int:
        """What one token costs in this block, without its children."""
        matrices = (each for each in self.parameters.values() if isinstance(each, Matrix))
        return sum(matrix.uses * matrix.outputs * matrix.inputs for matrix in matrices)

    def named_blocks(self, outer: str = "") -> Iterator[tuple[str, "Block"]]:
        yield (name := dotted(outer, self.name)), self
        for child in self.children:
            yield from child.named_blocks(name)


@dataclass
class ForwardContext:
    """One pass of a batch through the blocks."""

    ops: Operations
    batch: StagedBatch
    caches: Mapping[Block, LayerCache]
    ranks: int
    shared: dict[Block, Tensor] = field(default_factory=dict)  # what a block leaves for later ones

    def paged(self, block: Block) -> CacheLayer:
        cache = self.caches[block]
        assert isinstance(cache, CacheLayer)
        return cache

    def states(self, block: Block) -> Tensor:
        """[slots, the floats that its `RecurrentState` asks for]."""
        cache = self.caches[block]
        assert isinstance(cache, Tensor)
        return cache

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        """Views of consecutive runs of columns."""
        parts, start = [], 0
        for width in widths:
            parts.append(self.ops.columns(x, start, start + width))
            start += width
        return parts

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Completes the result of a linear whose inputs are cut between ranks."""
        return self.ops.all_reduce(partial_sum) if self.ranks > 1 else partial_sum
