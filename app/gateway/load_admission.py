"""Lets a request wait for its model's load only if that can come in time."""

import math
import random
import time
from collections.abc import Sequence

from headrace.app.gateway.residence import Residence
from headrace.app.gateway.swaps import SwapPlanner
from headrace.engine.errors import OverloadedError
from headrace.engine.inputs import Caller
from headrace.engine.scheduling.waits import FLOOD, LONGEST_HINT, MARGIN, time_left

_RETRY_MARGIN = 1.25
_RETRY_GRACE = 2.0  # seconds that a model is kept past a Retry-After, which is rounded up


class LoadAdmission:
    def __init__(self, residences: Sequence[Residence], swaps: SwapPlanner) -> None:
        self._residences = residences
        self._swaps = swaps

    def check(self, residence: Residence, caller: Caller) -> float:
        """Returns how long a request may wait for its model, or raises its refusal."""
        model, now = residence.model, time.monotonic()
        if now < residence.retry_at:
            raise unavailable(residence)
        if caller.background:
            return math.inf
        if len(residence.waiters) >= model.limits.max_num_seqs + model.settings.max_queued_requests:
            raise self.refusal(residence, "queue_full", "the queue is full")
        # As in an engine, one user who is alone gains nothing from a refusal.
        present = [each for other in self._residences for each in other.live_callers()]
        is_alone = len(present) < FLOOD and all(each.tenant == caller.tenant for each in present)
        limit = math.inf if caller.max_wait is None else caller.max_wait
        limit = limit if is_alone else min(limit, model.settings.max_wait)
        wait = self._swaps.seconds_until_loaded(residence, now)
        if wait * MARGIN > time_left(caller, limit):
            cause = f"its model would take about {wait:.1f} s to load, and the limit is {limit:g} s"
            raise self.refusal(residence, "predicted_wait", cause)
        return limit

    def refusal(self, residence: Residence, reason: str, cause: str) -> OverloadedError:
        """Books the load that its Retry-After counts on."""
        now = time.monotonic()
        delay = _RETRY_MARGIN * self._swaps.seconds_until_loaded(residence, now)
        delay = min(delay, LONGEST_HINT) + random.uniform(0.1, 0.5)
        residence.booked_until = max(residence.booked_until, now + delay + _RETRY_GRACE)
        return OverloadedError(f"The request cannot be served in time: {cause}.", reason, delay)


def unavailable(residence: Residence) -> OverloadedError:
    message = f"The model {residence.model.name!r} could not be loaded; see the server's log."
    delay = max(0.0, residence.retry_at - time.monotonic())
    return OverloadedError(message, "model_unavailable", delay)
