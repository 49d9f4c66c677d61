"""Turns at a device that several models share, each from a process of its own.

It is weighted fair queuing on the device's time. Each key's weight is split between the models for
which it has work, so a key gains nothing by using more of them. The state is a small file, and
there is no arbiter: whoever has the turn hands it on between two steps. A turn that is held too
long is simply taken, so a model that is stuck or dead holds nobody up.
"""

import asyncio
import fcntl
import os
import pickle
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.engine.inputs import Caller

_QUANTUM = 0.05  # seconds; threads spin for a while after each hand-over, so those must be few
_GRACE = 1.0  # seconds beyond two of its steps, after which a turn is taken from its holder
_QUIET_AFTER = 2.0  # seconds
_BACKGROUND = 0.2  # the weight of a model with only such work, to that of all live work


class Seat(NamedTuple):
    """One model's place at a device, as file descriptors."""

    number: int
    board: int
    bell: int  # a pipe, which is readable once this model has been given the turn
    bells: Sequence[int]  # the other end of every seat's


class Claim(NamedTuple):
    weights: Mapping[str, float]  # of the tenants that have live work
    step_seconds: float  # of its longest steps, while it shares
    used: float = 0.0  # seconds, divided by its weight


class Outlook(NamedTuple):
    """What the other models leave to a request."""

    share: float = 1.0  # of the device's time
    delay: float = 0.0  # seconds until its model's turn
    tenants: frozenset[str] = frozenset()  # that have live work on them


@dataclass
class _Board:
    claims: dict[int, Claim] = field(default_factory=dict)  # of the models that have work
    live_at: dict[int, float] = field(default_factory=dict)
    clock: float = 0.0  # the `used` of the last to be chosen, from which a newcomer starts
    holder: int | None = None
    granted_at: float = 0.0
    expires_at: float = 0.0

    def grant(self, seat: int, now: float) -> None:
        if seat != self.holder:
            self.holder, self.granted_at = seat, now
        self.expires_at = now + 2 * self.claims[seat].step_seconds + _GRACE

    def choose(self) -> int:
        """The holder loses a tie."""
        seat = min(self.claims, key=lambda seat: (self.claims[seat].used, seat == self.holder))
        self.clock = max(self.clock, self.claims[seat].used)
        return seat


class Turns:
    def __init__(self, seat: Seat) -> None:
        self.crowded = False  # another model has live work, or had a moment ago
        self._seat = seat
        self._used = 0.0
        self._since: float | None = None  # its time is charged up to here; None: it has no turn
        self._expires_at = 0.0
        self.leave()  # an earlier process in this seat may have died with a claim

    def take(self, weights: Mapping[str, float], step_seconds: float, *, in_flight: bool) -> bool:
        """Says whether a step may be launched. The turn is kept until none is `in_flight`."""
        me, now = self._seat.number, time.monotonic()
        with self._editing() as board:
            self._charge(board, now)
            board.claims[me] = Claim(weights, step_seconds, self._used)
            if weights:
                board.live_at[me] = now
            self.crowded = any(
                now - at < _QUIET_AFTER for seat, at in board.live_at.items() if seat != me
            )
            if board.holder not in (None, me):
                self._since, self._expires_at = None, board.expires_at
                if now < board.expires_at:
                    return False
                board.claims.pop(board.holder, None)
            is_new = board.holder == me and now - board.granted_at < _QUANTUM
            chosen = me if is_new else board.choose()
            self._give(board, me if in_flight else chosen, now)
            return chosen == me

    def leave(self) -> None:
        """Call it when there is no step to launch, and none in flight."""
        me, now = self._seat.number, time.monotonic()
        with self._editing() as board:
            self._charge(board, now)
            board.claims.pop(me, None)
            self._since = None
            if board.holder == me:
                board.holder = None
                if board.claims:
                    self._give(board, board.choose(), now)

    async def wait(self) -> None:
        """Returns once `take` is worth another try."""
        loop, bell, rung = asyncio.get_running_loop(), self._seat.bell, asyncio.Event()
        loop.add_reader(bell, rung.set)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(rung.wait(), self._expires_at - time.monotonic())
        finally:
            loop.remove_reader(bell)
        with suppress(BlockingIOError):
            os.read(bell, 4096)

    def outlook(self, caller: Caller, weights: Mapping[str, float]) -> Outlook:
        """`weights` is of the tenants that this model has now."""
        me = self._seat.number
        with self._locked() as board:
            others = {seat: claim for seat, claim in board.claims.items() if seat != me}
        own = Claim({**weights, caller.tenant: caller.weight}, 0.0)
        shares = _weights({**others, me: own})
        return Outlook(
            shares[me] / sum(shares.values()),
            sum(claim.step_seconds for claim in others.values()),
            frozenset(tenant for claim in others.values() for tenant in claim.weights),
        )

    def _charge(self, board: _Board, now: float) -> None:
        if (me := self._seat.number) not in board.claims:
            self._used = max(self._used, board.clock)
        elif self._since is not None:
            self._used += (now - self._since) / _weights(board.claims)[me]

    def _give(self, board: _Board, seat: int, now: float) -> None:
        board.grant(seat, now)
        is_own = seat == self._seat.number
        self._since, self._expires_at = now if is_own else None, board.expires_at
        if not is_own:
            with suppress(BlockingIOError):  # it has been rung already
                os.write(self._seat.bells[seat], b"!")

    @contextmanager
    def _editing(self) -> Iterator[_Board]:
        with self._locked() as board:
            yield board
            os.pwrite(self._seat.board, pickle.dumps(board), 0)

    @contextmanager
    def _locked(self) -> Iterator[_Board]:
        file = self._seat.board
        fcntl.lockf(file, fcntl.LOCK_EX)  # which ends with the process
        try:
            stored = os.pread(file, os.fstat(file).st_size, 0)
            yield pickle.loads(stored) if stored else _Board()
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN)


def _weights(claims: Mapping[int, Claim]) -> dict[int, float]:
    models = Counter(tenant for claim in claims.values() for tenant in claim.weights)
    live = {
        seat: sum(weight / models[tenant] for tenant, weight in claim.weights.items())
        for seat, claim in claims.items()
    }
    background = _BACKGROUND * sum(live.values()) or 1.0
    return {seat: weight or background for seat, weight in live.items()}
