"""What the tiers and the transfer share: a block's bytes, and places that can give them back."""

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
    """`label` says which block this is meant to be, so that one in the wrong place fails too."""
    hasher = xxh3_128(label)
    hasher.update(row.data)
    return hasher.digest()


@dataclass
class Meter:
    """Counts one tier's blocks, and learns how quickly they come back."""

    name: str
    usual_seconds: float  # for a block, before any has been timed
    saved: int = 0
    restored: int = 0
    failures: int = 0  # restores that ended early

    def __post_init__(self) -> None:
        self.seconds = self.usual_seconds

    def learn(self, seconds: float) -> None:
        self.seconds += _LEARNING_RATE * (seconds - self.seconds)

    def doubt(self) -> None:
        """It was passed over as too slow. Without this, one slow spell would be its last use."""
        self.learn(min(self.seconds, self.usual_seconds))


class BlockSource(Protocol):
    meter: Meter

    def has(self, key: BlockKey) -> bool:
        """Called on the event loop, so it never waits."""

    def read(self, keys: Sequence[BlockKey], row: Bytes) -> Iterator[BlockKey]:
        """Put each block into `row` in turn. Ends early at one that is missing or damaged."""
