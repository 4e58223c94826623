"""An engine's totals since its start. The core keeps them, so every API server tells the same."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from jaxserve.config import Limits
from jaxserve.engine.stats import FinishedCompletion, Stats
from jaxserve.scheduler import FinishReason


def one_two_five(lowest: float, highest: float) -> list[float]:
    """The bounds 1, 2, 5, 10, 20, ... and their tenths, within a range."""
    ladder = (float(f"{digit}e{power}") for power in range(-3, 9) for digit in (1, 2, 5))
    return [bound for bound in ladder if lowest <= bound <= highest]


_TOKEN_SECONDS = [
    float(f"{digits}e{power}") for power in range(-3, 2) for digits in (1, 1.5, 2, 2.5, 4, 5, 7.5)
]
_REQUEST_SECONDS = [*_TOKEN_SECONDS, *one_two_five(100, 10_000)]


class Histogram:
    """For one writer. prometheus_client's takes two locks for each value."""

    def __init__(self, description: str, bounds: Sequence[float]) -> None:
        self.description = description
        self.sum = 0.0
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def buckets(self) -> list[tuple[str, int]]:
        """Each upper bound, with the number of values up to it."""
        labels = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(labels, itertools.accumulate(self._counts), strict=True))


class EngineMetrics:
    """`observe` runs between steps, so it only adds to plain numbers."""

    def __init__(self, limits: Limits) -> None:
        self.latest = Stats()
        """The last step's state and totals, without its lists."""
        self.endings = dict.fromkeys(get_args(FinishReason), 0)
        self.histograms = _histograms(limits)
        self.draft_outcomes: Counter[tuple[int, int]] = Counter()
        """How often each pair of (drafted, accepted) came about."""
        self._limits = limits
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0

    def observe(self, stats: Stats) -> None:
        self.latest = replace(
            stats,
            draft_outcomes=[],
            first_token_latencies=[],
            inter_token_latencies=[],
            longest_outputs=[],
            finished=[],
        )
        self._prompt_tokens += stats.prompt_tokens
        self._cached_tokens += stats.cached_prompt_tokens
        self._generated_tokens += stats.generated_tokens
        self.draft_outcomes.update(stats.draft_outcomes)
        if stats.step_tokens:
            self.histograms["iteration_tokens_total"].observe(stats.step_tokens)
        for latency in stats.first_token_latencies:
            self.histograms["time_to_first_token_seconds"].observe(latency)
        # Completions that were also in the step before all waited equally long.
        for latency, times in Counter(stats.inter_token_latencies).items():
            self.histograms["inter_token_latency_seconds"].observe(latency, times)
        for length in stats.longest_outputs:
            self.histograms["request_max_num_generation_tokens"].observe(length)
        for finished in stats.finished:
            self.endings[finished.reason] += 1
            if finished.reason not in ("abort", "error"):
                for name, value in _measures(finished).items():
                    self.histograms[name].observe(value)

    def counters(self) -> dict[str, int]:
        """By vLLM's names."""
        counters = {
            "prompt_tokens": self._prompt_tokens,
            "prompt_tokens_cached": self._cached_tokens,
            "generation_tokens": self._generated_tokens,
            "num_preemptions": self.latest.total_preemptions,
            "prefix_cache_queries": self.latest.total_prefix_queries,
            "prefix_cache_hits": self.latest.total_prefix_hits,
        }
        if self._limits.num_host_blocks:
            counters["external_prefix_cache_queries"] = self.latest.total_host_queries
            counters["external_prefix_cache_hits"] = self.latest.total_host_hits
        if self._limits.max_drafts:
            counts = self.draft_outcomes.items()
            counters["spec_decode_num_drafts"] = self.draft_outcomes.total()
            counters["spec_decode_num_draft_tokens"] = sum(n * made for (made, _), n in counts)
            counters["spec_decode_num_accepted_tokens"] = sum(n * kept for (_, kept), n in counts)
        return counters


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
        "request_max_num_generation_tokens": ("Length of a request's longest sample.", lengths),
        "request_params_max_tokens": ("Most output tokens allowed.", lengths),
        "request_params_n": ("Samples of one prompt.", one_two_five(1, 20)),
        "iteration_tokens_total": (
            "Tokens in a step.",
            one_two_five(1, limits.max_num_batched_tokens),
        ),
    }
    return {name: Histogram(*row) for name, row in table.items()}


def _measures(finished: FinishedCompletion) -> dict[str, float]:
    inference_time = finished.prefill_time + finished.decode_time
    measures: dict[str, float] = {
        "e2e_request_latency_seconds": finished.queue_time + inference_time,
        "request_queue_time_seconds": finished.queue_time,
        "request_prefill_time_seconds": finished.prefill_time,
        "request_decode_time_seconds": finished.decode_time,
        "request_inference_time_seconds": inference_time,
        "request_prompt_tokens": len(finished.prompt_token_ids),
        "request_generation_tokens": finished.num_generated,
        "request_params_max_tokens": finished.max_tokens,
    }
    if finished.index == 0:
        measures["request_params_n"] = finished.n
    if num_gaps := max(finished.num_generated - 1, 0):
        measures["request_time_per_output_token_seconds"] = finished.decode_time / num_gaps
    return measures
