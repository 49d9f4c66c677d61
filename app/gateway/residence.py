"""One model's stay in memory: who uses it, who waits for it, and when it may give way."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.app.gateway.served_model import ServedModel
from headrace.app.telemetry.record import RequestRecord
from headrace.engine.inputs import Caller
from headrace.engine.transport.process import ProcessClient

# While it is in use, a model stays for so many times its load. So however requests alternate,
# at most a quarter of the time goes on loads.
_TENURE = 3
_SHORTEST_TENURE = 2.0  # seconds
_BACKGROUND_PATIENCE = 10  # tenures, after which one batch's model gives way to another's
_LONGEST_LINGER = 1.0  # seconds
_SMOOTHING = 0.2


class Holder(NamedTuple):
    caller: Caller
    since: float


class Waiter(NamedTuple):
    caller: Caller
    granted: asyncio.Future[None]


@dataclass(eq=False)
class Residence:
    """Times are from `time.monotonic`."""

    model: ServedModel
    load_seconds: float  # predicted
    state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
    since: float = 0.0  # that it has been in this state
    client: ProcessClient | None = None
    closing: bool = False  # it is to give way, so new requests wait for its next load
    signalled: bool = False  # its process has been asked to end
    holders: dict[RequestRecord, Holder] = field(default_factory=dict)
    waiters: dict[RequestRecord, Waiter] = field(default_factory=dict)
    wanted_since: float | None = None
    used_at: float = -math.inf  # when its last live request ended
    request_seconds: float = 0.0  # of a usual live request
    # A refusal's Retry-After is a promise: first of a load, and then that the model is kept.
    booked_until: float = 0.0
    kept_until: float = 0.0
    failures: int = 0  # in a row
    retry_at: float = 0.0  # after a failure

    @property
    def on_demand(self) -> bool:
        return self.model.settings.load == "on-demand"

    @property
    def is_open(self) -> bool:
        return self.state == "loaded" and not self.closing

    @property
    def tenure(self) -> float:
        return max(_SHORTEST_TENURE, _TENURE * self.load_seconds)

    def live_callers(self) -> list[Caller]:
        callers = [holder.caller for holder in self.holders.values()]
        callers += [waiter.caller for waiter in self.waiters.values()]
        return [caller for caller in callers if not caller.background]

    def is_wanted(self, now: float) -> bool:
        return bool(self.waiters) or self.is_wanted_live(now)

    def is_wanted_live(self, now: float) -> bool:
        is_live = any(not waiter.caller.background for waiter in self.waiters.values())
        return is_live or now < self.booked_until or not self.on_demand

    def working(self, *, background: bool) -> list[RequestRecord]:
        """Lists the holders that still need the engine. One that is only being read does not."""
        return [
            request
            for request, holder in self.holders.items()
            if holder.caller.background == background
            and not (request.generations and all(g.ended_at for g in request.generations))
        ]

    def note_loaded(self, began: float, now: float) -> None:
        """A slower load is believed at once, and a faster one by half."""
        seconds = now - began
        earlier = self.load_seconds if self.model.loads > 1 else seconds
        self.load_seconds = max(seconds, (earlier + seconds) / 2)
        self.state, self.since = "loaded", now

    def grant(self, now: float) -> None:
        """Lets in the requests that wait."""
        for request, (caller, granted) in self.waiters.items():
            if not granted.done():
                self.holders[request] = Holder(caller, now)
                granted.set_result(None)
        self.waiters.clear()
        self.kept_until, self.booked_until = max(self.kept_until, self.booked_until), 0.0

    def refuse_waiters(self, error: Exception) -> None:
        for waiter in self.waiters.values():
            if not waiter.granted.done():
                waiter.granted.set_exception(error)
        self.waiters.clear()

    def release(self, request: RequestRecord, now: float) -> None:
        self.waiters.pop(request, None)
        if (holder := self.holders.pop(request, None)) and not holder.caller.background:
            weight = _SMOOTHING if self.request_seconds else 1.0
            self.request_seconds += weight * (now - holder.since - self.request_seconds)
            self.used_at = now

    def gives_way(self, now: float, *, to_live: bool) -> bool:
        """Says whether it should take no more requests, since another model needs its room."""
        if now < self.kept_until:
            return False
        quiet = 0.0 if self.working(background=False) else now - self.used_at
        if to_live:
            # A client that has just had its answer often asks again at once.
            linger = min(_LONGEST_LINGER, self.load_seconds / 4)
            return quiet >= linger or now - self.since >= self.tenure
        has_had_enough = now - self.since >= _BACKGROUND_PATIENCE * self.tenure
        is_idle = not self.working(background=True) and now - self.since >= _LONGEST_LINGER
        return quiet >= self.tenure and (is_idle or has_had_enough)

    def seconds_until_free(self, now: float) -> float:
        """Predicts when it could be unloaded for a live request."""
        if self.state != "loaded":
            return 0.0
        ends = [self._end_of(request) for request in self.working(background=False)]
        if not self.gives_way(now, to_live=True):
            is_busy = bool(ends) or now - self.used_at < _LONGEST_LINGER
            closes_at = max(self.kept_until, self.since + self.tenure if is_busy else now)
            ends.append(closes_at + self.request_seconds)
        return max([now, *ends]) - now

    def _end_of(self, request: RequestRecord) -> float:
        seconds = sum(generation.predicted_wait for generation in request.generations)
        if request.params:
            seconds += self.model.decode_time.decode_seconds(request.params)
        return self.holders[request].since + max(seconds, self.request_seconds)
