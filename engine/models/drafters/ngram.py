"""Prompt lookup: guesses what followed a sequence's last few tokens when they occurred before."""

from array import array

from headrace.engine.models.drafters.base import Drafter, Guesser

_SIZES = (4, 2)  # the longer match is the better guess


class NgramLookup(Drafter):
    name = "n-gram lookup"

    def new_guesser(self) -> Guesser:
        return _Index().look_up


class _Index:
    def __init__(self) -> None:
        self._ends: dict[bytes, int] = {}  # the latest of each n-gram
        self._indexed = 1

    def look_up(self, tokens: "array[int]", count: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for size in _SIZES:
                self._ends[tokens[max(0, end - size) : end].tobytes()] = end
        self._indexed = len(tokens)
        for size in _SIZES:
            if found := self._ends.get(tokens[-size:].tobytes()):
                return (tokens[found : found + count].tolist() * count)[:count]  # a short loop
        return []
