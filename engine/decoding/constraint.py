"""The one interface between a grammar and the decoding loop."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """One sequence's place in a grammar. A method that raises fails that request alone."""

    @property
    def finished(self) -> bool:
        """Nothing but the end may follow."""

    def mask(self) -> NDArray[np.uint32] | None:
        """The tokens allowed next, as `SampleRow.mask`, EOS among them if it may end; None: all."""

    def advance(self, token_id: int) -> None: ...

    def fork(self) -> "Constraint": ...
