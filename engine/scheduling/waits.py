"""The rules of waiting that an engine's admission and the gateway's loads have in common."""

import time

from headrace.engine.inputs import Caller

MARGIN = 1.1  # a late refusal is worse than an early one, so predictions must clear by this
LONGEST_HINT = 60.0  # seconds; the OpenAI SDK does not retry after much longer hints
FLOOD = 4  # sequences of one tenant; an agent with its side requests has fewer


def time_left(caller: Caller, limit: float) -> float:
    """Returns what parsing, tokenizing and compiling have left of a request's wait limit."""
    return limit if caller.arrived_at is None else limit - (time.monotonic() - caller.arrived_at)
