"""Which heads, which part of an MLP and which tokens fall to one rank."""

import math
from dataclasses import dataclass

_ALIGNMENT = 32  # a block of MXFP4, and a group of most other quantized weights


class UnshareableError(ValueError):
    """A block cannot be cut between so many ranks. The message names what it has too few of."""


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1  # how many ranks there are

    def require(self, possible: bool, sizes: str) -> None:
        if not possible:
            raise UnshareableError(sizes)

    def heads(self, count: int, width: int = 1) -> slice:
        """Of `count` heads, each `width` wide. With too few, neighbouring ranks repeat one."""
        self.require(self.divides(count), f"{count} heads")
        first = self.rank * count // self.size
        return slice(first * width, (first + self.head_count(count)) * width)

    def head_count(self, count: int) -> int:
        return max(1, count // self.size)

    def divides(self, heads: int) -> bool:
        return heads % self.size == 0 or self.size % heads == 0

    def neurons(self, count: int) -> slice:
        """Of an MLP's width. Shares may differ by a block, so that no block is cut."""
        self.require(count >= self.size, f"a width of {count} in its MLPs")
        block = math.gcd(count, _ALIGNMENT)
        if count // block < self.size:
            block = 1
        start, stop = (count // block * rank // self.size for rank in (self.rank, self.rank + 1))
        return slice(start * block, stop * block)

    def tokens(self, vocabulary: int) -> slice:
        """All but the last rank have `most_tokens`."""
        most = self.most_tokens(vocabulary)
        return slice(self.rank * most, min((self.rank + 1) * most, vocabulary))

    def most_tokens(self, vocabulary: int) -> int:
        return -(-vocabulary // self.size)
