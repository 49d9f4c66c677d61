"""Hashes each token and those before it to rows of an n-gram table, exactly, in 64-bit integers."""

import math
from collections.abc import Iterator
from itertools import accumulate, count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Longs = NDArray[np.int64]

_GOLDEN = 0x9E3779B97F4A7C15
_SEED_STEP = 10007  # from one table to the next


class NgramHash(NamedTuple):
    """The first heads hash the latest two tokens, as many more the latest three, and so on."""

    multipliers: list[int]  # for each token of the longest n-gram, the latest first
    sizes: list[int]  # each head's number of rows,
    offsets: list[int]  # and its first row

    @classmethod
    def seeded(
        cls, seed: int, table: int, length: int, heads: int, least_size: int, vocabulary: int
    ) -> "NgramHash":
        """That of a model's table number `table`. Every head of every table has its own prime."""
        sizes = list(islice(_primes_from(least_size), table * heads, (table + 1) * heads))
        bound = max(1, (2**63 - 1) // vocabulary // 2)  # so that no product overflows
        draws = islice(_splitmix64(seed + _SEED_STEP * table), 1, length + 1)
        return cls([draw % bound * 2 + 1 for draw in draws], sizes, [0, *accumulate(sizes[:-1])])

    def fits(self, length: int, heads: int, rows: int) -> bool:
        return [len(each) for each in self] == [length, heads, heads] and all(
            0 <= offset < offset + size <= rows
            for offset, size in zip(self.offsets, self.sizes, strict=True)
        )

    def rows(self, ngrams: Longs) -> Longs:
        """[T, length], the latest token first, to [T, heads]."""
        hashes = np.bitwise_xor.accumulate(ngrams * np.array(self.multipliers, np.int64), axis=1)
        by_head = hashes[:, 1:].repeat(len(self.sizes) // (ngrams.shape[1] - 1), axis=1)
        sizes, offsets = np.array([self.sizes, self.offsets], np.int64)
        rows: Longs = by_head % sizes + offsets
        return rows


def _primes_from(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _splitmix64(state: int) -> Iterator[int]:
    for z in count(state + _GOLDEN, _GOLDEN):
        z %= 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31
