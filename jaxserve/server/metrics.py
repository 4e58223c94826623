"""The engine's statistics for Prometheus, under vLLM's names so that its dashboards work."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from jaxserve.engine.messages import EngineInfo
from jaxserve.engine.metrics import EngineMetrics

_LABELS = ("model_name", "engine")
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


def render_metrics(
    metrics: EngineMetrics, info: EngineInfo, model_name: str, replica: int, num_refused: int
) -> bytes:
    """The page of /metrics. `num_refused` counts the requests that never reached the engine."""
    return generate_latest(_Page(metrics, info, (model_name, str(replica)), num_refused))


@dataclass(frozen=True)
class _Page(Collector):
    metrics: EngineMetrics
    info: EngineInfo
    labels: tuple[str, str]
    num_refused: int

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()
        for name, histogram in self.metrics.histograms.items():
            spread = HistogramMetricFamily(f"vllm:{name}", histogram.description, labels=_LABELS)
            spread.add_metric(self.labels, histogram.buckets(), histogram.sum)
            yield spread

    def _gauges(self) -> Iterator[Metric]:
        now, config, limits = self.metrics.latest, self.info.config, self.info.limits
        gauge = partial(self._family, GaugeMetricFamily)
        yield gauge("num_requests_running", "Samples being run.", {(): now.num_running})
        yield gauge("num_requests_waiting", "Samples in the queue.", {(): now.num_waiting})
        yield gauge("kv_cache_usage_perc", "KV pool in use, from 0 to 1.", {(): now.kv_cache_usage})
        if size := limits.snapshot_blocks:
            count, share = now.num_state_blocks // size, now.num_state_blocks / limits.num_blocks
            yield gauge("state_snapshots", "Recurrent states in the pool.", {(): count})
            yield gauge("state_snapshot_usage_perc", "Their share of it, from 0 to 1.", {(): share})
        pool = {
            "block_size": limits.block_size,
            "cache_dtype": config.kv_cache_dtype,
            "num_gpu_blocks": limits.num_blocks,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": config.gpu_memory_utilization,
        }
        yield gauge("cache_config_info", "The pool.", {tuple(map(str, pool.values())): 1}, *pool)
        levels = {"awake": None, "weights_offloaded": 1, "discard_all": 2}
        states = {(name,): int(now.sleep_level == level) for name, level in levels.items()}
        yield gauge("engine_sleep_state", "1 for its state.", states, "sleep_state")
        if config.enable_lora:
            adapters = {
                "max_lora": str(config.max_loras),
                "running_lora_adapters": ",".join(now.running_adapters),
                "waiting_lora_adapters": ",".join(now.waiting_adapters),
            }
            # Routers take the series with the largest value for the present one.
            sample = {tuple(adapters.values()): time.time()}
            yield gauge("lora_requests_info", "Adapters in use, at this time.", sample, *adapters)

    def _counters(self) -> Iterator[Metric]:
        metrics, counter = self.metrics, partial(self._family, CounterMetricFamily)
        totals = metrics.counters() | {"admission_rejections": self.num_refused}
        for name, total in totals.items():
            yield counter(name, _COUNTERS[name], {(): total})
        endings = {(reason,): count for reason, count in metrics.endings.items()}
        yield counter("request_success", "Samples ended.", endings, "finished_reason")
        if max_drafts := self.info.limits.max_drafts:
            counts = metrics.draft_outcomes.items()
            by_place = {
                (str(place),): sum(n for (_, kept), n in counts if kept > place)
                for place in range(max_drafts)
            }
            name = "spec_decode_num_accepted_tokens_per_pos"
            yield counter(name, "Drafts kept, by their place.", by_place, "position")

    def _family(
        self, kind: type, name: str, description: str, values: Mapping[Any, float], *labels: str
    ) -> Metric:
        family = kind(f"vllm:{name}", description, labels=(*_LABELS, *labels))
        for label_values, value in values.items():
            family.add_metric((*self.labels, *label_values), value)
        return family
