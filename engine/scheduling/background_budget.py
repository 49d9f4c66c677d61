"""How much of each step background work may take while live requests are about."""

import math
import time

from headrace.engine.scheduling.cost import CostModel, Work

# Slower steps keep more live requests in the batch, which slows the steps again. At half of the
# engine's capacity, a fifth more in each step comes to about two fifths more for each token.
_STRETCH = 1.2
# Between live requests steps stay short, since the next one must wait for the step in flight.
_STRETCH_BETWEEN = 1.5
_QUIET_AFTER = 2.0  # seconds
_ONE_TOKEN = Work(1, 1)


class BackgroundBudget:
    def __init__(self, cost: CostModel) -> None:
        self._cost = cost
        self._live_at = -math.inf
        self._debt = 0.0  # seconds; the least useful piece of work can overrun a step's limit

    def is_shared(self, *, live: bool) -> bool:
        """Says whether there are `live` requests now, or were a moment ago."""
        now = time.monotonic()
        if live:
            self._live_at = now
        return now - self._live_at < _QUIET_AFTER

    def limit_alone(self) -> float:
        """Returns the time limit of a step that has no live work."""
        self._debt = 0.0
        return _STRETCH_BETWEEN * self._cost.seconds(_ONE_TOKEN)

    def limit_beside(self, live: float, allowance: float) -> float:
        """Returns the time limit of a step whose live work takes `live` seconds.

        Call `spend` once the step is planned.
        """
        return max(live, min(_STRETCH * live, allowance)) - self._debt

    def spend(self, work: Work, limit: float) -> None:
        self._debt = max(0.0, self._cost.seconds(work) - limit)
