"""One key's allowances of requests, tokens and concurrent calls."""

import time
from collections.abc import Callable

from headrace.app.errors import ApiError

_CONCURRENCY_RETRY = 1.0  # seconds; when another call of the key will end is not known
_SPARE_POLL = 0.01  # seconds


class Allowance:
    """A bucket that holds a minute's worth and refills evenly. It can be overdrawn."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit = per_minute
        self._clock = clock
        self._level = float(per_minute)
        self._filled_at = clock()

    @property
    def level(self) -> float:
        now = self._clock()
        self._level = min(self.limit, self._level + (now - self._filled_at) * self.limit / 60)
        self._filled_at = now
        return self._level

    def spend(self, amount: float) -> None:
        """A negative amount is a refund."""
        self._level = min(self.limit, self.level - amount)

    def seconds_until(self, level: float) -> float:
        return max(0.0, (level - self.level) * 60 / self.limit)


class Quota:
    """None means no limit."""

    def __init__(
        self,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        max_concurrent: int | None = None,
    ) -> None:
        rates = {"requests": requests_per_minute, "tokens": tokens_per_minute}
        self._allowances = {unit: Allowance(rate) for unit, rate in rates.items() if rate}
        self._max_concurrent = max_concurrent
        self._concurrent = 0
        self._held = 0  # tokens that running requests may yet use, and have been charged
        self._held_in_background = 0  # the part of those that batches hold

    @property
    def is_limited(self) -> bool:
        return bool(self._allowances or self._max_concurrent)

    def seconds_until_spare(self) -> float:
        """Background work leaves half of each limit to the key's live requests."""
        waits = [
            self._seconds_until(unit, max(1, allowance.limit / 2), _SPARE_POLL)
            for unit, allowance in self._allowances.items()
        ]
        if self._max_concurrent and self._concurrent >= max(1, self._max_concurrent // 2):
            waits.append(_SPARE_POLL)
        return max(waits, default=0.0)

    def enter(self) -> None:
        """Count one more call, or raise a 429."""
        self.check("requests", "tokens")
        if self._max_concurrent and self._concurrent >= self._max_concurrent:
            message = f"This key may run {self._max_concurrent} requests at a time."
            raise ApiError(429, message, code="max_concurrent", retry_after=_CONCURRENCY_RETRY)
        self._concurrent += 1
        self.spend("requests", 1)

    def leave(self) -> None:
        self._concurrent -= 1

    def check(self, *units: str) -> None:
        """Raise a 429 for the allowance that will be empty longest, if any is empty."""
        # A batch's line may wait long for its turn, so what it holds keeps no live request out.
        least = {"requests": 1, "tokens": 1 - self._held_in_background}
        waits = [
            (self._seconds_until(unit, least[unit], _CONCURRENCY_RETRY), unit)
            for unit in units
            if unit in self._allowances
        ]
        wait, unit = max(waits, default=(0.0, ""))
        if wait:
            message = f"This key has used its {self._allowances[unit].limit} {unit} per minute."
            if unit == "tokens" and self._held:
                message += " A running request holds its max_tokens, or the rest of the context."
            raise ApiError(429, message, code=f"{unit}_per_minute", retry_after=wait)

    def hold(self, tokens: int, *, background: bool) -> Callable[[int], None]:
        """Charges the most that a request may use. Call the result with what it did use."""

        def change(amount: int) -> None:
            self._held += amount
            self._held_in_background += amount if background else 0

        def settle(used: int) -> None:
            change(-tokens)
            self.spend("tokens", used - tokens)

        change(tokens)
        self.spend("tokens", tokens)
        return settle

    def spend(self, unit: str, amount: float) -> None:
        if allowance := self._allowances.get(unit):
            allowance.spend(amount)

    def headers(self) -> dict[str, str]:
        """OpenAI's, for the limits that this key has."""
        headers = {}
        for unit, allowance in self._allowances.items():
            reset = allowance.seconds_until(allowance.limit)
            headers[f"x-ratelimit-limit-{unit}"] = str(allowance.limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(allowance.level)))
            headers[f"x-ratelimit-reset-{unit}"] = f"{reset:.3f}s"
        if self._max_concurrent:
            free = self._max_concurrent - self._concurrent
            headers["x-ratelimit-limit-concurrent"] = str(self._max_concurrent)
            headers["x-ratelimit-remaining-concurrent"] = str(free)
        return headers

    def _seconds_until(self, unit: str, level: float, poll: float) -> float:
        """Held tokens may come back at any moment, so a wait for those is `poll` at most."""
        allowance, held = self._allowances[unit], self._held if unit == "tokens" else 0
        return min(allowance.seconds_until(level), max(poll, allowance.seconds_until(level - held)))
