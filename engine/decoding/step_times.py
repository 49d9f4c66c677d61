"""How long decode steps take at each depth of drafting.

The cost model leaves out what drafts add: more experts to read, copies of recurrent states, and
on a GPU a host that can no longer work ahead. So each depth has a measured correction.
"""

from collections import defaultdict
from dataclasses import dataclass

from headrace.engine.models.drafters.base import Drafter
from headrace.engine.scheduling.cost import CostModel, Work

_LEARNING_RATE = 0.2
_STALE_STEPS = 50  # after so many, a correction counts for nothing beside a new measurement
_OPTIMISM = 0.999  # a depth looks so much cheaper for each step without it, until it is tried again
_UNTRIED_PLAIN = 0.5  # the cost model learns from plain steps only, so before any it is rough


@dataclass(slots=True)
class _Correction:
    factor: float
    age: int = 0  # in steps


class StepTimes:
    def __init__(self, cost: CostModel, drafter: Drafter) -> None:
        self._cost = cost
        self._drafter = drafter
        # By the batch's size, to within a factor of two, and then by depth.
        self._corrections: defaultdict[int, dict[int, _Correction]] = defaultdict(dict)

    def estimate(self, sequences: int, work: Work, depth: int) -> float:
        """Returns the seconds of a step that drafts so deep, and whose target then does `work`."""
        plain = self._cost.seconds(Work(sequences, sequences, work.keys, work.keys))
        return self._cost.seconds(work) + plain * self._drafter.relative_cost(depth)

    def correction(self, sequences: int, depth: int) -> float:
        """Returns what to multiply an estimate by.

        An untried depth gets the least that is plausible, so that it is tried if it could pay.
        """
        known = self._corrections[sequences.bit_length()]
        if own := known.get(depth):
            return float(own.factor * _OPTIMISM**own.age)
        if known and not depth:
            return _UNTRIED_PLAIN
        shallower = (each.factor for own_depth, each in known.items() if own_depth < depth)
        return min(shallower, default=min([1.0, *(each.factor for each in known.values())]))

    def learn(self, sequences: int, work: Work, depth: int, seconds: float) -> None:
        known = self._corrections[sequences.bit_length()]
        factor = seconds / self.estimate(sequences, work, depth)
        own = known.setdefault(depth, _Correction(factor))
        weight = min(1.0, _LEARNING_RATE + own.age / _STALE_STEPS)
        own.factor += weight * (min(factor, 2 * own.factor) - own.factor)  # a hiccup counts little
        for each in known.values():
            each.age += 1
        own.age = 0
