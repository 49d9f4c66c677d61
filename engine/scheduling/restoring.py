"""What the scheduler asks of the cache tiers and of KV transfer."""

from collections.abc import Callable
from typing import Protocol

from headrace.engine.cache.prefix_index import CachedPrefix
from headrace.engine.scheduling.sequence import Sequence


class PrefixRestorer(Protocol):
    """Brings blocks into the prefix cache from elsewhere, while their sequence waits."""

    def tokens_saved(self, sequence: Sequence, cached: int) -> int:
        """Estimates the prefill that a restore would save, net of its own time, in tokens."""

    def is_coming(
        self, sequence: Sequence, prefix: CachedPrefix, make_room: Callable[[], bool]
    ) -> bool:
        """Says whether more than `prefix` is on its way, and starts a restore if that pays.

        `make_room` preempts someone for the sequence, or returns False.
        """
