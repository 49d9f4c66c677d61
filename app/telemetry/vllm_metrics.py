"""vLLM's metrics, as its dashboards and the Kubernetes inference gateway read them."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.app.telemetry.collectors import BulkHistogram
from headrace.app.telemetry.observed import ObservedModel
from headrace.engine.errors import AbortedError
from headrace.engine.frontend.generation import Generation
from headrace.engine.info import Stats

_LENGTHS = [first * 10**power for power in range(6) for first in (1, 2, 5)]  # tokens


class VllmMetrics(Collector):
    """It reads the engine's state, so it must be scraped on the event loop."""

    def __init__(
        self,
        model: ObservedModel,
        token_gaps: BulkHistogram,
        wait_buckets: Sequence[float],
        gap_buckets: Sequence[float],
    ) -> None:
        self._model = model
        self._labels = {"model_name": model.name, "engine": "0"}
        self._finishes = Counter(stop=0, length=0, abort=0, error=0)
        # The second is the name that older dashboards read.
        self._histograms = dict.fromkeys(
            ("inter_token_latency_seconds", "time_per_output_token_seconds"), token_gaps
        )
        for name, description, buckets in (
            ("time_to_first_token_seconds", "From admission to the first token", wait_buckets),
            ("e2e_request_latency_seconds", "From admission to the last token", wait_buckets),
            ("request_queue_time_seconds", "From admission to the first step", wait_buckets),
            ("request_prefill_time_seconds", "From the first step to a token", wait_buckets),
            ("request_decode_time_seconds", "From the first token to the last", wait_buckets),
            ("request_inference_time_seconds", "From the first step to the last", wait_buckets),
            ("request_time_per_output_token_seconds", "A request's mean gap", gap_buckets),
            ("request_prompt_tokens", "Length of a prompt", _LENGTHS),
            ("request_generation_tokens", "Length of a choice", _LENGTHS),
            ("request_max_num_generation_tokens", "Length of the longest choice", _LENGTHS),
        ):
            self._histograms[name] = BulkHistogram(name, description, buckets)

    def first_token(self, wait: float) -> None:
        self._observe("time_to_first_token_seconds", wait)

    def ended(self, generation: Generation) -> None:
        begun, first, end = generation.begun_at, generation.first_token_at, generation.ended_at
        if generation.error or begun is None or first is None or end is None:
            self._finishes["abort" if isinstance(generation.error, AbortedError) else "error"] += 1
            return
        self._finishes.update(generation.finish_reasons)
        self._observe("e2e_request_latency_seconds", end - generation.arrived_at)
        self._observe("request_queue_time_seconds", begun - generation.arrived_at)
        self._observe("request_prefill_time_seconds", first - begun)
        self._observe("request_decode_time_seconds", end - first)
        self._observe("request_inference_time_seconds", end - begun)
        for prompt in generation.prompts:
            self._observe("request_prompt_tokens", len(prompt.token_ids))
        for length in (lengths := generation.choice_lengths()):
            self._observe("request_generation_tokens", length)
        self._observe("request_max_num_generation_tokens", longest := max(lengths, default=0))
        if longest > 1:
            self._observe("request_time_per_output_token_seconds", (end - first) / (longest - 1))

    def collect(self) -> Iterator[Metric]:
        if self._model.is_loaded:
            yield from self._of_the_engine()
        names = [*self._labels, "finished_reason"]
        finishes = CounterMetricFamily("vllm:request_success", "Choices ended", labels=names)
        for reason, count in self._finishes.items():
            finishes.add_metric([*self._labels.values(), reason], count)
        yield finishes
        for name, histogram in self._histograms.items():
            yield histogram.family(f"vllm:{name}", self._labels)

    def _of_the_engine(self) -> Iterator[Metric]:
        stats, limits = self._model.engine.stats(), self._model.engine.limits
        names, values = list(self._labels), list(self._labels.values())
        usage = stats.used_blocks / stats.total_blocks
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, description, value in (
            (gauge, "num_requests_running", "Sequences in the batch", stats.running),
            (gauge, "num_requests_waiting", "Sequences in the queue", stats.waiting),
            (gauge, "kv_cache_usage_perc", "Share of blocks held, 0 to 1", usage),
            (gauge, "gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", usage),
            (counter, "prompt_tokens", "Prompt tokens, cached or not", stats.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated", stats.generated_tokens),
            (counter, "prefix_cache_queries", "Prompt tokens looked up", stats.prompt_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found", stats.cached_tokens),
            (counter, "num_preemptions", "Sequences sent back to the queue", stats.preemptions),
            (counter, "spec_decode_num_drafts", "Runs of tokens drafted", stats.drafts),
            (counter, "spec_decode_num_draft_tokens", "Tokens drafted", stats.drafted_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Tokens kept", stats.accepted_tokens),
        ):
            family = kind(f"vllm:{name}", description, labels=names)
            family.add_metric(values, value)
            yield family
        sizes = {
            "block_size": str(limits.block_size),
            "num_gpu_blocks": str(limits.cache_tokens // limits.block_size),
            "enable_prefix_caching": str(self._model.engine.info.prefix_cacheable),
        }
        cache = gauge("vllm:cache_config_info", "The KV cache's sizes", labels=list(sizes))
        cache.add_metric(list(sizes.values()), 1)
        yield cache
        if self._model.engine.adapters.slots:
            yield self._adapters_in_use(stats)

    def _adapters_in_use(self, stats: Stats) -> Metric:
        """Its value is the time: of several such samples, a router takes the latest."""
        adapters = self._model.engine.adapters
        labels = {"max_lora": str(adapters.slots)}
        for state, digests in (
            ("running", stats.running_adapters),
            ("waiting", stats.waiting_adapters),
        ):
            names = [name for name, each in adapters.loaded.items() if each.digest in digests]
            labels[f"{state}_lora_adapters"] = ",".join(names)
        family = GaugeMetricFamily("vllm:lora_requests_info", "Adapters in use", labels=[*labels])
        family.add_metric(list(labels.values()), time.time())
        return family

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value, 1)
