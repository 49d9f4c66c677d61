"""What the tiers and the transfer share: a block's bytes, and the sources that hold blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from xxhash import xxh3_128

from headrace.engine.cache.events import BlockKey
from headrace.engine.worker.block_io import Bytes

Fill = Callable[[Bytes], bool]
"""Puts a block into the row that it is given. False if it no longer has the block."""

CHECKSUM_BYTES = 16
_LEARNING_RATE = 0.25


def checksum(label: bytes, row: Bytes) -> bytes:
    """Hashes a block with a `label` that names it, so that a misplaced block fails too."""
    hasher = xxh3_128(label)
    hasher.update(row.data)
    return hasher.digest()


@dataclass
class Meter:
    """Counts one tier's blocks, and learns how quickly they come back."""

    name: str
    initial_seconds: float  # for a block, before any has been timed
    saved: int = 0
    restored: int = 0
    failures: int = 0  # restores that ended early

    def __post_init__(self) -> None:
        self.seconds = self.initial_seconds

    def learn(self, seconds: float) -> None:
        self.seconds += _LEARNING_RATE * (seconds - self.seconds)

    def decay_estimate(self) -> None:
        """Moves a slow estimate back towards the initial one, each time the tier is passed over.

        Without this, a tier would never be used again after one slow spell.
        """
        self.learn(min(self.seconds, self.initial_seconds))


class BlockSource(Protocol):
    meter: Meter

    def has(self, key: BlockKey) -> bool:
        """Says whether the source has a block. It is called on the event loop, and never waits."""

    def read(self, keys: Sequence[BlockKey], row: Bytes) -> Iterator[BlockKey]:
        """Put each block into `row` in turn. Ends early at one that is missing or damaged."""
