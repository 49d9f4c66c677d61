"""What the scheduler asks of the cache tiers and of KV transfer."""

from collections.abc import Callable
from typing import Protocol

from headrace.engine.cache.prefix_index import CachedPrefix
from headrace.engine.scheduling.sequence import Sequence


class PrefixRestorer(Protocol):
    """Brings blocks into the prefix cache from elsewhere, while their sequence waits."""

    def spared_tokens(self, sequence: Sequence, cached: int) -> int:
        """How many tokens past the `cached` ones a restore is worth, once its time is paid for."""

    def is_coming(
        self, sequence: Sequence, prefix: CachedPrefix, make_room: Callable[[], bool]
    ) -> bool:
        """Whether more than `prefix` is on its way. Starts it, if that beats computing it.

        `make_room` preempts someone for the sequence, or returns False.
        """
