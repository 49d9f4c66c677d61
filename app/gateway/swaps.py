"""Chooses which models give way to one that is wanted, and predicts how long that takes."""

from collections.abc import Iterable, Sequence

from headrace.app.gateway.residence import Residence
from headrace.engine.info import MemoryPlan

_LATE = 0.25  # of a load's predicted time, that it is expected to take once it has overrun


class SwapPlanner:
    def __init__(self, residences: Sequence[Residence], plan: MemoryPlan) -> None:
        self._residences = residences
        self._plan = plan

    def queue(self, now: float) -> list[Residence]:
        """Lists the models that wait for a load, in order. Live requests come before batches."""
        waiting = [each for each in self._residences if each.wanted_since is not None]
        return sorted(
            waiting,
            key=lambda each: (
                each.state != "loading",
                each.on_demand,
                not each.is_wanted_live(now),
                each.wanted_since,
            ),
        )

    def in_memory(self) -> list[Residence]:
        """Lists those on demand that take room, in the order in which they should give way."""
        return sorted(
            (each for each in self._residences if each.on_demand and each.state != "unloaded"),
            key=lambda each: (
                each.state != "unloading",
                not each.closing,
                each.state == "loading",
                bool(each.working(background=False)),
                bool(each.holders),
                each.used_at,
            ),
        )

    def victims(self, wanted: Residence, present: Iterable[Residence]) -> list[Residence]:
        """Returns the first of `present` that must go, and none that need not."""
        staying = [each for each in present if each is not wanted]
        leaving = []
        while staying and not self._fit([wanted, *staying]):
            leaving.append(staying.pop(0))
        for each in leaving[::-1]:
            if self._fit([wanted, *staying, each]):
                staying.append(each)
                leaving.remove(each)
        return leaving

    def seconds_until_loaded(self, wanted: Residence, now: float) -> float:
        """Plays the queue forward. Each model ahead is taken to be in use for its whole tenure."""
        queue = [
            each for each in self.queue(now) if each.is_wanted_live(now) or each.state == "loading"
        ]
        ahead = queue[: queue.index(wanted)] if wanted in queue else queue
        free_in = {each: each.seconds_until_free(now) for each in self.in_memory()}
        clock = 0.0
        for each in (*ahead, wanted):
            if each.state == "loading":
                clock = max(each.since + each.load_seconds - now, _LATE * each.load_seconds)
            else:
                gone = [free_in.pop(victim, 0.0) for victim in (each, *self.victims(each, free_in))]
                clock = max(clock, each.retry_at - now, *gone) + each.load_seconds
            if each.on_demand:
                free_in[each] = max(clock + each.tenure, each.booked_until - now)
                free_in[each] += each.request_seconds
        return clock

    def _fit(self, residences: Iterable[Residence]) -> bool:
        """The others' room is kept for them even while they are not loaded."""
        resident = (each for each in self._residences if not each.on_demand)
        return self._plan.has_room({each.model.name for each in (*residences, *resident)})
