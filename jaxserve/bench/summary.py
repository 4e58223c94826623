"""A run's figures, under vLLM's names and definitions."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxserve.bench.exchange import Reply
from jaxserve.bench.load import Run
from jaxserve.bench.workload import BenchError

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}
Result = dict[str, Any]


def parse_goodput(limits: Sequence[str]) -> dict[str, float]:
    """From `ttft:500` and the like to limits in seconds."""
    parsed = {}
    for limit in limits:
        name, _, amount = limit.partition(":")
        if name not in ("ttft", "tpot", "e2el") or not amount.replace(".", "", 1).isdecimal():
            raise BenchError(f"a goodput limit is ttft:MS, tpot:MS or e2el:MS, not {limit!r}")
        parsed[name] = float(amount) / 1e3
    return parsed


def summarize(
    run: Run,
    goodput: Mapping[str, float] | None = None,
    latencies: Sequence[str] = tuple(LATENCIES),
    percentiles: Sequence[float] = (50, 95, 99),
) -> Result:
    """Only successful requests count."""
    replies = [reply for reply in run.replies if not reply.error]
    times = list(map(latencies_of, replies))
    num_in = sum(reply.prompt_len for reply in replies)
    num_out = sum(reply.output_len or 0 for reply in replies)
    num_good = sum(
        all(seconds <= limit for name, limit in (goodput or {}).items() for seconds in own[name])
        for own in times
    )
    result: Result = {
        "duration": run.duration,
        "completed": len(replies),
        "failed": len(run.replies) - len(replies),
        "total_input_tokens": num_in,
        "total_output_tokens": num_out,
        "request_throughput": len(replies) / run.duration,
        "request_goodput": num_good / run.duration if goodput else None,
        "output_throughput": num_out / run.duration,
        "total_token_throughput": (num_in + num_out) / run.duration,
        **_peaks(replies),
        "rtfx": 0.0,
        "prefix_cache_hit_rate": _hit_rate(replies, run.counters),
        **_speculation(run.counters),
    }
    for name in latencies:
        values = 1e3 * np.array([seconds for own in times for seconds in own[name]] or [0])
        statistics = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        statistics |= {f"p{share:g}": np.percentile(values, share) for share in percentiles}
        result |= {f"{label}_{name}_ms": float(value) for label, value in statistics.items()}
    return result


def details(run: Run) -> Result:
    replies = run.replies
    return {
        "input_lens": [reply.prompt_len for reply in replies],
        "output_lens": [0 if reply.error else reply.output_len for reply in replies],
        "start_times": [reply.start for reply in replies],
        "ttfts": [r.chunk_times[0] - r.start if r.chunk_times else 0.0 for r in replies],
        "itls": [np.diff(reply.chunk_times).tolist() for reply in replies],
        "generated_texts": [reply.text for reply in replies],
        "errors": [reply.error for reply in replies],
    }


def latencies_of(reply: Reply) -> dict[str, list[float]]:
    first, last = reply.chunk_times[0], reply.chunk_times[-1]
    num_later = (reply.output_len or 0) - 1
    return {
        "ttft": [first - reply.start],
        "tpot": [(last - first) / num_later] if num_later > 0 else [],
        "itl": np.diff(reply.chunk_times).tolist(),
        "e2el": [last - reply.start],
    }


def _peaks(replies: Sequence[Reply]) -> Result:
    """Over whole seconds. The rate counts chunks, as vLLM's does."""
    origin = min((reply.start for reply in replies), default=0)
    chunks: Counter[int] = Counter()
    open_requests: Counter[int] = Counter()
    for reply in replies:
        seconds = [math.floor(time - origin) for time in (reply.start, *reply.chunk_times)]
        chunks.update(seconds[1:])
        open_requests.update(range(seconds[0], seconds[-1] + 1))
    return {
        "max_output_tokens_per_s": float(max(chunks.values(), default=0)),
        "max_concurrent_requests": max(open_requests.values(), default=0),
    }


def _hit_rate(replies: Sequence[Reply], counters: Counter[str]) -> float | None:
    """A percentage. Usage comes first, since the server's counters include other clients."""
    if any(reply.cached_tokens is not None for reply in replies):
        cached = sum(reply.cached_tokens or 0 for reply in replies)
        return 100 * cached / sum(reply.prompt_len for reply in replies)
    queries = counters["prefix_cache_queries"]
    return 100 * counters["prefix_cache_hits"] / queries if queries > 0 else None


def _speculation(counters: Counter[str]) -> Result:
    drafts, drafted, accepted = (
        counters[f"spec_decode_num_{name}"]
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    if drafts <= 0 or drafted <= 0:
        return {}
    names = (f"spec_decode_num_accepted_tokens_per_pos/{index}" for index in itertools.count())
    by_position = [counters[name] for name in itertools.takewhile(counters.__contains__, names)]
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_acceptance_length": 1 + accepted / drafts,
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": drafted,
        "spec_decode_accepted_tokens": accepted,
        "spec_decode_per_position_acceptance_rates": [count / drafts for count in by_position],
    }
