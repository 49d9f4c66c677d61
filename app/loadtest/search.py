"""Finding the highest load that passes: double, bisect, then hold it."""

import math
from collections.abc import Awaitable, Callable

from headrace.app.loadtest.results import Finding, Load, Phase

Passes = Callable[[Load, Phase], Awaitable[bool]]

_RATE_PRECISION = 1.05
_LOWEST_RATE = 1 / 64  # of the starting one
_RETREAT = 0.9


async def find_max(passes: Passes, start: Load, ceiling: float) -> Finding:
    """The load that is reported has itself passed a confirming trial."""
    whole = start.kind == "concurrency"
    floor = 1 if whole else min(start.level, ceiling) * _LOWEST_RATE

    def at(level: float) -> Load:
        return Load(kind=start.kind, level=math.floor(level) if whole else float(f"{level:.3g}"))

    best, failed = 0.0, math.inf
    load = at(min(start.level, ceiling))
    while load.level >= floor and best < load.level < failed:
        if await passes(load, "search"):
            best = load.level
        else:
            failed = load.level
        if not whole and failed <= best * _RATE_PRECISION:
            break
        load = at(min(2 * best, ceiling) if failed == math.inf else (best + failed) / 2)

    # A queue that grows slowly passes a short trial, and fails a long one.
    load = at(best)
    while load.level >= floor:
        if await passes(load, "confirm"):
            return Finding(highest=load, at_ceiling=failed == math.inf and load.level == best)
        load = at(load.level * _RETREAT)
    return Finding(highest=None)
