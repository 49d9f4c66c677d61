"""The one interface between the core step and the ways to pick tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from headrace.engine.backends.batch import SamplerOutput, SampleRow
from headrace.engine.decoding.hypothesis import Hypothesis
from headrace.engine.outputs import Output
from headrace.engine.scheduling.queues import Seating
from headrace.engine.scheduling.sequence import Chunk

Emit = Callable[[Output], None]
"""Takes over an output whose index counts this prompt's choices."""


class Search(ABC):
    """Grows one prompt into its choices. It is done when it has retired all its sequences."""

    def __init__(self, root: Hypothesis, seating: Seating, emit: Emit) -> None:
        self._root = root
        self._rules = root.rules
        self._params = root.rules.params
        self._seating = seating
        self._emit = emit

    @abstractmethod
    def rows(self, chunk: Chunk) -> list[SampleRow]:
        """What to draw. `source` counts from the chunk's last token on through its drafts."""

    @abstractmethod
    def accept(self, chunk: Chunk, draws: SamplerOutput) -> int:
        """Act on the draws, which start at `chunk.first_row`. Returns the tokens generated."""
