"""Tables that give codes their values. All the weights of one kind share them.

They are not dataclasses, so that a weight passes them on whole when it is cut, joined or moved.
"""

from collections.abc import Sequence

from torch import Tensor


class Codebook:
    """The sixteen values that 4-bit codes stand for."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = tuple(values)

    @classmethod
    def signed(cls, magnitudes: Sequence[float]) -> "Codebook":
        """A code's low three bits choose one of up to eight magnitudes, and its top bit negates."""
        eight = [*magnitudes, *[magnitudes[0]] * (8 - len(magnitudes))]
        return cls([*eight, *(-magnitude for magnitude in eight)])


class Grid:
    """The combinations of magnitudes that a run of four or eight inputs can have."""

    def __init__(self, entries: Tensor) -> None:
        # uint8 [at most 1024, size]: codes of a signed codebook, below 8, or below 4 in runs of 8
        self.entries = entries
        self.size = entries.shape[1]
