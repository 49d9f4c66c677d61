"""The one interface between the core step and the ways to pick tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from collections.abc import Sequence as Items

from headrace.engine.backends.sampling import SamplerOutput
from headrace.engine.decoding.hypothesis import Hypothesis
from headrace.engine.outputs import Output
from headrace.engine.scheduling.queues import SequenceQueues
from headrace.engine.scheduling.sequence import Sequence
from headrace.engine.worker.step import Draw, SamplingState

Emit = Callable[[Output], None]
"""Takes over an output whose index counts this prompt's choices."""


class Search(ABC):
    """Grows one prompt into its choices. It is done when it has retired all its sequences."""

    def __init__(
        self, root: Hypothesis, sampling: SamplingState, queues: SequenceQueues, emit: Emit
    ) -> None:
        self.sampling = sampling  # what the runner keeps in each of its sequences' rows
        self._root = root
        self._params = root.params
        self._width = root.params.width
        self._queues = queues
        self._emit = emit

    @abstractmethod
    def hypothesis(self, sequence: Sequence) -> Hypothesis: ...

    @abstractmethod
    def cut_short(self, sequence: Sequence) -> None:
        """The cache cannot hold another token of it, so it ends as it would at `max_tokens`."""

    @abstractmethod
    def draws(self, sequence: Sequence, drafts: int) -> list[Draw]:
        """What to draw after a chunk. A plain decode draws one token without asking."""

    @abstractmethod
    def accept(
        self, sequence: Sequence, drawn: SamplerOutput, index: int, drafts: Items[int] = ()
    ) -> int:
        """Act on the sequence's draws, which start at `index`. Returns the tokens generated."""

    def accept_ordinary(self, sequence: Sequence, token: int) -> str | None:
        """A shortcut for a plain decode whose token only adds text, which is returned.

        None if there is more to it: nothing has changed then, and `accept` must follow.
        """
        return None
