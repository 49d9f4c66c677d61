"""Collectors that prometheus_client does not have."""

import os
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

from prometheus_client import ProcessCollector
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_NOT_SUMMED = ("process_start_time_seconds", "process_max_fds")


class BulkHistogram(Collector):
    """Takes a value many times in one call, so that a step costs the same for any batch."""

    def __init__(self, name: str, description: str, buckets: Sequence[float]) -> None:
        self._name = name
        self._description = description
        self._bounds = [*buckets, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0
        self._created = time.time()

    def observe(self, value: float, times: int) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, name: str, labels: Mapping[str, str]) -> HistogramMetricFamily:
        """The counts so far, under any name."""
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        family = HistogramMetricFamily(name, self._description, labels=list(labels))
        family.add_metric(list(labels.values()), list(buckets), self._sum)
        return family

    def collect(self) -> Iterator[Metric]:
        family = self.family(self._name, {})
        family.add_sample(f"{self._name}_created", {}, self._created)
        yield family


class ByModel(Collector):
    """Joins the models' series, and labels those that do not name their model yet."""

    def __init__(self, collectors: Mapping[str, Collector]) -> None:
        self._collectors = collectors

    def collect(self) -> Iterator[Metric]:
        joined: dict[str, Metric] = {}
        for model, collector in self._collectors.items():
            for own in collector.collect():
                family = joined.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += [
                    sample
                    if "model_name" in sample.labels
                    else sample._replace(labels={"model": model, **sample.labels})
                    for sample in own.samples
                ]
        yield from joined.values()


class ProcessesCollector(Collector):
    """The `process_*` metrics, summed over this process and the engines'."""

    def __init__(self, other_pids: Callable[[], Sequence[int]]) -> None:
        self._other_pids = other_pids

    def collect(self) -> Iterator[Metric]:
        own, *others = (
            [*ProcessCollector(pid=partial(int, pid), registry=None).collect()]
            for pid in (os.getpid(), *self._other_pids())
        )
        for family in own:
            if family.name not in _NOT_SUMMED:
                more = (
                    f.samples[0].value for each in others for f in each if f.name == family.name
                )
                family.samples[0] = family.samples[0]._replace(
                    value=family.samples[0].value + sum(more)
                )
            yield family
