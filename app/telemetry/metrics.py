"""Prometheus metrics. Labels hold only names that the operator or this code chose."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, Info
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.app.telemetry.collectors import BulkHistogram, ByModel, ProcessesCollector
from headrace.app.telemetry.observed import ObservedModel
from headrace.app.telemetry.record import RequestRecord
from headrace.app.telemetry.vllm_metrics import VllmMetrics
from headrace.engine.frontend.generation import Generation, Observer
from headrace.engine.info import TierStats

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300)
_GAPS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_REFUSALS = (
    "predicted_wait",
    "queue_full",
    "wait_expired",
    "cache_full",
    "draining",
    "requests_per_minute",
    "tokens_per_minute",
    "max_concurrent",
    "session_limit",
)


class Metrics:
    """With `labelled`, each series has its model's name, which is empty for a request with none."""

    def __init__(
        self,
        models: Sequence[ObservedModel],
        key_names: Collection[str],
        process_ids: Callable[[], Sequence[int]],
        *,
        labelled: bool,
    ) -> None:
        self.registry = CollectorRegistry()
        self._requests: dict[str, _RequestCounts] = {}
        registries: dict[str, CollectorRegistry] = {}
        for model in models:
            label = model.name if labelled else ""
            own = registries[label] = CollectorRegistry()
            model.observe(_ModelMetrics(model, key_names, own))
            self._requests[label] = _RequestCounts(own)
            if labelled:
                own.register(_LoadsCollector(model))
        if labelled:
            self._requests[""] = _RequestCounts(registries.setdefault("", CollectorRegistry()))
        self.registry.register(ByModel(registries) if labelled else registries[""])
        self.registry.register(ProcessesCollector(process_ids))

    def count_request(self, request: RequestRecord) -> None:
        self._requests[request.model_label].count(request)


class _RequestCounts:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(_counter, registry)
        self._requests = counter("requests", "Requests ended", "protocol", "route", "status")
        self._refusals = counter("refusals", "Requests refused with 429 or 503", "reason")
        for reason in _REFUSALS:  # a series that starts at zero lets `rate` see its first event
            self._refusals.labels(reason)

    def count(self, request: RequestRecord) -> None:
        self._requests.labels(request.protocol, request.route, request.status).inc()
        if request.error and request.error.is_refusal:
            self._refusals.labels(request.error.code).inc()


class _ModelMetrics(Observer):
    def __init__(
        self, model: ObservedModel, key_names: Iterable[str], registry: CollectorRegistry
    ) -> None:
        def histogram(name: str, description: str) -> Histogram:
            name = f"headrace_{name}_seconds"
            return Histogram(name, description, buckets=_WAITS, registry=registry)

        self._first_token = histogram("time_to_first_token", "From admission to the first token")
        self._gap = BulkHistogram(
            "headrace_time_between_tokens_seconds", "Between a sequence's steps", _GAPS
        )
        registry.register(self._gap)
        self._queue = histogram("queue_time", "From admission to the first step")
        self._duration = histogram("request_duration", "From admission to the last token")
        self._prediction = histogram(
            "prediction_error", "Distance of the time to first token from its prediction"
        )
        self._tokens = _counter(registry, "tokens", "Tokens of ended requests", "key", "kind")
        for name in key_names:
            for kind in ("prompt", "cached", "generated"):
                self._tokens.labels(name, kind)
        Info("headrace_model", "The served model", registry=registry).info({"model": model.name})
        registry.register(_EngineCollector(model))
        self._vllm = VllmMetrics(model, self._gap, _WAITS, _GAPS)
        registry.register(self._vllm)

    def first_token(self, generation: Generation) -> None:
        if generation.caller.background:  # it waits by design, and must not page or scale anyone
            return
        assert generation.first_token_at is not None
        assert generation.begun_at is not None
        wait = generation.first_token_at - generation.arrived_at
        self._first_token.observe(wait)
        self._vllm.first_token(wait)
        self._queue.observe(generation.begun_at - generation.arrived_at)
        self._prediction.observe(abs(wait - generation.predicted_wait))

    def token_gaps(self, gaps: Mapping[float, int]) -> None:
        for seconds, sequences in gaps.items():
            self._gap.observe(seconds, sequences)

    def ended(self, generation: Generation) -> None:
        if generation.first_token_at is None or generation.ended_at is None:
            return
        name = generation.caller.tenant
        self._tokens.labels(name, "prompt").inc(generation.prompt_tokens)
        self._tokens.labels(name, "cached").inc(generation.cached_tokens)
        self._tokens.labels(name, "generated").inc(generation.generated_tokens)
        if generation.caller.background:
            return
        if generation.error is None:
            self._duration.observe(generation.ended_at - generation.arrived_at)
        self._vllm.ended(generation)


def _counter(registry: CollectorRegistry, name: str, description: str, *labels: str) -> Counter:
    return Counter(f"headrace_{name}_total", description, labels, registry=registry)


class OneKeysView(Collector):
    """Shows the series of the whole server and of one key, and leaves out those of other keys."""

    def __init__(self, registry: CollectorRegistry, key_name: str) -> None:
        self._registry = registry
        self._key_name = key_name

    def collect(self) -> Iterator[Metric]:
        name = self._key_name
        for family in self._registry.collect():
            shown = copy(family)
            shown.samples = [s for s in family.samples if s.labels.get("key", name) == name]
            yield shown


class _LoadsCollector(Collector):
    def __init__(self, model: ObservedModel) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("headrace_model_loaded", "1 while it is", self._model.is_loaded)
        yield CounterMetricFamily("headrace_model_loads", "Times it was loaded", self._model.loads)


class _EngineCollector(Collector):
    """Reads the engine's state when scraped, so it must be scraped on the event loop."""

    def __init__(self, model: ObservedModel) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        if not self._model.is_loaded:
            return
        stats, limits = self._model.engine.stats(), self._model.engine.limits
        for name, description, value in (
            ("running_sequences", "Sequences in the batch", stats.running),
            ("waiting_sequences", "Sequences in the queue", stats.waiting),
            ("max_running_sequences", "--max-num-seqs", limits.max_num_seqs),
            ("kv_cache_used_blocks", "Blocks that sequences and sessions hold", stats.used_blocks),
            ("kv_cache_blocks", "Blocks in the cache", stats.total_blocks),
            (
                "kv_cache_usage_ratio",
                "Share of blocks held",
                stats.used_blocks / stats.total_blocks,
            ),
            ("sessions", "Open sessions", stats.sessions),
        ):
            yield GaugeMetricFamily(f"headrace_{name}", description, value)
        for name, description, value in (
            ("steps", "Engine steps", stats.steps),
            ("prompt_tokens", "Prompt tokens, cached or not", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens found in the prefix cache", stats.cached_tokens),
            ("generated_tokens", "Tokens generated", stats.generated_tokens),
            ("preemptions", "Sequences sent back to the queue", stats.preemptions),
            ("drafted_tokens", "Tokens drafted by speculation", stats.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that were accepted", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"headrace_{name}", description, value)
        if stats.tiers:
            yield from _tier_metrics(stats.tiers)


def _tier_metrics(tiers: Sequence[TierStats]) -> Iterator[Metric]:
    for kind, field, description in (
        (GaugeMetricFamily, "used_bytes", "Size of the tier's blocks"),
        (CounterMetricFamily, "saved_blocks", "Blocks written to the tier, or sent"),
        (CounterMetricFamily, "restored_blocks", "Blocks that came back from it"),
        (CounterMetricFamily, "failures", "Restores that ended early, and unusable tickets"),
    ):
        family = kind(f"headrace_kv_tier_{field}", description, labels=["tier"])
        for tier in tiers:
            family.add_metric([tier.name], getattr(tier, field))
        yield family
