"""The geometry of a latency-against-throughput plot. The report's template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from headrace.app.loadtest import wording
from headrace.app.loadtest.results import Results, Stage

WIDTH, HEIGHT = 360, 280
LEFT, RIGHT, TOP, BOTTOM = 46, 334, 28, 236  # with room for the axes' longest labels

_TICKS = 5
_LETTER_WIDTH, _LINE_HEIGHT, _DOT = 6.5, 11, 9  # pixels


@dataclass(frozen=True)
class Axis:
    """From 0 to a round number, laid between two pixel positions."""

    step: float
    steps: int
    start: float
    end: float

    @classmethod
    def covering(cls, highest: float, start: float, end: float) -> "Axis":
        rough = (highest or 1) / _TICKS
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough)
        return cls(step, math.floor(highest / step) + 1, start, end)

    def place(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / (self.step * self.steps), 1)

    def ticks(self) -> list[tuple[float, str]]:
        values = (index * self.step for index in range(self.steps + 1))
        return [(self.place(value), f"{value:,g}") for value in values]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    stage: Stage
    caption: str
    label: str
    label_at: tuple[float, float] | None  # its centre; None where there is no room


@dataclass(frozen=True)
class Plot:
    title: str
    x_unit: str
    y_unit: str
    x_axis: Axis
    y_axis: Axis
    lines: list[list[Point]]  # one for each run, in order of load
    targets: list[tuple[float, str]]  # height and caption


def plot(runs: Sequence[Results], time: str, percentile: str) -> Plot | None:
    """`time` is a key of `wording.TIMES`. None if no run measured it."""
    curves = [[stage for stage in _by_load(run) if getattr(stage, time)] for run in runs]
    if not (stages := [stage for curve in curves for stage in curve]):
        return None
    in_tokens = all(stage.output_tokens_per_second for stage in stages)
    x_unit = "output tokens/s" if in_tokens else "requests/s"

    def throughput(stage: Stage) -> float:
        return (in_tokens and stage.output_tokens_per_second) or stage.requests_per_second

    def seconds(stage: Stage) -> float:
        return float(getattr(getattr(stage, time), percentile))

    limits = sorted({limit for run in runs if (limit := getattr(run.targets, time, None))})
    slowest = max(*map(seconds, stages), *limits, 0)
    y_unit, scale = ("s", 1) if slowest >= 1 else ("ms", 1000)
    x_axis = Axis.covering(max(map(throughput, stages)), LEFT, RIGHT)
    y_axis = Axis.covering(slowest * scale, BOTTOM, TOP)

    def place(stage: Stage) -> tuple[float, float]:
        return x_axis.place(throughput(stage)), y_axis.place(seconds(stage) * scale)

    taken = [(*place(stage), float(_DOT)) for stage in stages]

    def point(stage: Stage) -> Point:
        x, y = throughput(stage), seconds(stage)
        caption = f"{stage.load}: {wording.duration(y)} at {wording.number(x)} {x_unit}"
        label = f"{stage.load.level:g}{'/s' if stage.load.kind == 'rate' else ''}"
        label_at = _take_room(*place(stage), len(label) * _LETTER_WIDTH, taken)
        return Point(*place(stage), stage, caption, label, label_at)

    lines = [list(map(point, curve)) for curve in curves]
    targets = [(y_axis.place(limit * scale), f"{limit * scale:g} {y_unit}") for limit in limits]
    return Plot(wording.TIMES[time], x_unit, y_unit, x_axis, y_axis, lines, targets)


def _take_room(
    x: float, y: float, width: float, taken: list[tuple[float, float, float]]
) -> tuple[float, float] | None:
    """A free place beside a point. `taken` has the centre and width of each dot and label."""
    aside = (width + _DOT) / 2 + 2
    for dx, dy in product((0, -aside, aside), (-_LINE_HEIGHT - 1, 0, _LINE_HEIGHT + 1)):
        at_x, at_y = round(x + dx, 1), round(y + dy, 1)
        inside = at_x - width / 2 >= LEFT and at_x + width / 2 <= WIDTH and at_y < BOTTOM
        if inside and not any(
            abs(at_x - other_x) < (width + other) / 2 and abs(at_y - other_y) < _LINE_HEIGHT
            for other_x, other_y, other in taken
        ):
            taken.append((at_x, at_y, width))
            return at_x, at_y
    return None


def _by_load(results: Results) -> list[Stage]:
    """Of two trials of one load, the later: it is the confirming one."""
    latest = {stage.load.level: stage for stage in results.stages}
    return [latest[level] for level in sorted(latest)]
