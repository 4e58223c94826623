"""The engine's statistics for Prometheus, under vLLM's names so that its dashboards work."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.stats import FinishedSample, Stats
from jaxserve.scheduler import FinishReason
from jaxserve.server.capacity import Capacity
from jaxserve.server.histogram import Histogram, one_two_five

_LABELS = ("model_name", "engine")
_TOKEN_SECONDS = [
    float(f"{digits}e{power}") for power in range(-3, 2) for digits in (1, 1.5, 2, 2.5, 4, 5, 7.5)
]
_REQUEST_SECONDS = [*_TOKEN_SECONDS, *one_two_five(100, 10_000)]

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "prompt_tokens_cached": "Prompt tokens not computed.",
    "generation_tokens": "Tokens generated.",
    "num_preemptions": "Samples sent back to the queue.",
    "admission_rejections": "Requests refused for a full queue.",
    "prefix_cache_queries": "Tokens looked up.",
    "prefix_cache_hits": "Tokens found.",
    "external_prefix_cache_queries": "Tokens looked up in host memory.",
    "external_prefix_cache_hits": "Tokens restored from there.",
    "spec_decode_num_drafts": "Times a request had drafts.",
    "spec_decode_num_draft_tokens": "Tokens drafted.",
    "spec_decode_num_accepted_tokens": "Drafts kept.",
}


def _histograms(limits: Limits) -> dict[str, Histogram]:
    lengths = one_two_five(1, limits.max_model_len)
    table = {
        "time_to_first_token_seconds": ("From arrival to the first token.", _REQUEST_SECONDS),
        "inter_token_latency_seconds": ("Between outputs of one sample.", _TOKEN_SECONDS),
        "request_time_per_output_token_seconds": ("Mean gap between tokens.", _TOKEN_SECONDS),
        "e2e_request_latency_seconds": ("From arrival to the last token.", _REQUEST_SECONDS),
        "request_queue_time_seconds": ("From arrival to admission.", _REQUEST_SECONDS),
        "request_prefill_time_seconds": ("From admission to the first token.", _REQUEST_SECONDS),
        "request_decode_time_seconds": ("From the first token to the last.", _REQUEST_SECONDS),
        "request_inference_time_seconds": ("From admission to the last token.", _REQUEST_SECONDS),
        "request_prompt_tokens": ("Length of the prompt.", lengths),
        "request_generation_tokens": ("Length of the output.", lengths),
        "request_params_max_tokens": ("Most output tokens allowed.", lengths),
        "request_params_n": ("Samples of one prompt.", one_two_five(1, 20)),
        "iteration_tokens_total": (
            "Tokens in a step.",
            one_two_five(1, limits.max_num_batched_tokens),
        ),
    }
    return {name: Histogram(*row) for name, row in table.items()}


class Metrics(Collector):
    """`observe` runs between steps, so it only adds to plain numbers. A scrape does the rest."""

    def __init__(
        self,
        model_name: str,
        config: EngineConfig,
        limits: Limits,
        capacity: Capacity,
        replica: int,
    ) -> None:
        self._labels = (model_name, str(replica))
        self.latest = Stats()
        self._capacity = capacity
        self._cache_config = {
            "block_size": limits.block_size,
            "cache_dtype": config.kv_cache_dtype,
            "num_gpu_blocks": limits.num_blocks,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": config.gpu_memory_utilization,
        }
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._endings = dict.fromkeys(get_args(FinishReason), 0)
        self._histograms = _histograms(limits)
        self._max_drafts, self._offloads = limits.max_drafts, limits.num_host_blocks > 0
        self._draft_outcomes: Counter[tuple[int, int]] = Counter()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def observe(self, stats: Stats) -> None:
        self.latest = stats
        self._prompt_tokens += stats.prompt_tokens
        self._cached_tokens += stats.cached_prompt_tokens
        self._generated_tokens += stats.generated_tokens
        self._draft_outcomes.update(stats.draft_outcomes)
        if stats.step_tokens:
            self._histograms["iteration_tokens_total"].observe(stats.step_tokens)
        for latency in stats.first_token_latencies:
            self._histograms["time_to_first_token_seconds"].observe(latency)
        # Samples that were also in the step before all waited equally long.
        for latency, times in Counter(stats.inter_token_latencies).items():
            self._histograms["inter_token_latency_seconds"].observe(latency, times)
        for sample in stats.finished:
            self._endings[sample.reason] += 1
            if sample.reason not in ("abort", "error"):
                for name, value in _measures(sample).items():
                    self._histograms[name].observe(value)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def totals(self) -> dict[str, int]:
        totals = {
            "prompt_tokens": self._prompt_tokens,
            "prompt_tokens_cached": self._cached_tokens,
            "generation_tokens": self._generated_tokens,
            "num_preemptions": self.latest.total_preemptions,
            "admission_rejections": self._capacity.num_refused,
            "prefix_cache_queries": self.latest.total_prefix_queries,
            "prefix_cache_hits": self.latest.total_prefix_hits,
        }
        if self._offloads:
            totals["external_prefix_cache_queries"] = self.latest.total_host_queries
            totals["external_prefix_cache_hits"] = self.latest.total_host_hits
        if self._max_drafts:
            counts = list(self._draft_outcomes.items())
            totals["spec_decode_num_drafts"] = sum(n for _, n in counts)
            totals["spec_decode_num_draft_tokens"] = sum(n * made for (made, _), n in counts)
            totals["spec_decode_num_accepted_tokens"] = sum(n * kept for (_, kept), n in counts)
        return totals

    def collect(self) -> Iterator[Metric]:
        now, gauge, counter = self.latest, GaugeMetricFamily, CounterMetricFamily
        for name, description, value in (
            ("num_requests_running", "Samples being run.", now.num_running),
            ("num_requests_waiting", "Samples in the queue.", now.num_waiting),
            ("kv_cache_usage_perc", "KV pool in use, from 0 to 1.", now.kv_cache_usage),
        ):
            yield self._family(gauge, name, description, {(): value})
        settings = {tuple(map(str, self._cache_config.values())): 1}
        yield self._family(gauge, "cache_config_info", "The pool.", settings, *self._cache_config)
        levels = {"awake": None, "weights_offloaded": 1, "discard_all": 2}
        states = {(name,): int(now.sleep_level == level) for name, level in levels.items()}
        yield self._family(gauge, "engine_sleep_state", "1 for its state.", states, "sleep_state")

        for name, total in self.totals().items():
            yield self._family(counter, name, _COUNTERS[name], {(): total})
        endings = {(reason,): count for reason, count in self._endings.items()}
        yield self._family(counter, "request_success", "Samples ended.", endings, "finished_reason")
        if self._max_drafts:
            counts = list(self._draft_outcomes.items())
            by_place = {
                (str(place),): sum(n for (_, kept), n in counts if kept > place)
                for place in range(self._max_drafts)
            }
            name = "spec_decode_num_accepted_tokens_per_pos"
            yield self._family(counter, name, "Drafts kept, by their place.", by_place, "position")

        for name, histogram in self._histograms.items():
            spread = HistogramMetricFamily(f"vllm:{name}", histogram.description, labels=_LABELS)
            spread.add_metric(self._labels, histogram.buckets(), histogram.sum)
            yield spread

    def _family(
        self, kind: type, name: str, description: str, values: Mapping[Any, float], *labels: str
    ) -> Metric:
        family = kind(f"vllm:{name}", description, labels=(*_LABELS, *labels))
        for label_values, value in values.items():
            family.add_metric((*self._labels, *label_values), value)
        return family


def _measures(sample: FinishedSample) -> dict[str, float]:
    job, inference_time = sample.job, sample.prefill_time + sample.decode_time
    measures: dict[str, float] = {
        "e2e_request_latency_seconds": sample.queue_time + inference_time,
        "request_queue_time_seconds": sample.queue_time,
        "request_prefill_time_seconds": sample.prefill_time,
        "request_decode_time_seconds": sample.decode_time,
        "request_inference_time_seconds": inference_time,
        "request_prompt_tokens": len(job.prompt_token_ids),
        "request_generation_tokens": sample.num_generated,
        "request_params_max_tokens": job.max_len - len(job.prompt_token_ids),
    }
    if sample.index == 0:
        measures["request_params_n"] = job.params.n
    if num_gaps := max(sample.num_generated - 1, 0):
        measures["request_time_per_output_token_seconds"] = sample.decode_time / num_gaps
    return measures
