"""Benchmarks of an engine in this process, with no HTTP."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from jaxserve.bench.summary import Result
from jaxserve.engine.engine import Engine
from jaxserve.engine.startup import Started
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.utils.profiling import profile_into
from jaxserve.utils.progress import progress_bar

Prompts = Sequence[tuple[list[int], int]]
"""Token ids, and how many tokens to generate from them."""


def random_prompts(started: Started, count: int, input_len: int, output_len: int) -> Prompts:
    """Ids, so that a model with no tokenizer can be measured too."""
    ids = np.random.default_rng(0).integers(started.inputs.vocab_size, size=(count, input_len))
    return [(prompt, output_len) for prompt in ids.tolist()]


def measure_throughput(started: Started, prompts: Prompts, n: int, profile: Path | None) -> Result:
    """Every prompt arrives at once."""
    with profile_into(profile) if profile else nullcontext():
        seconds, num_out, num_cached = _run(started, prompts, n, shows_progress=True)
    num_in = sum(len(token_ids) for token_ids, _ in prompts)
    return {
        "elapsed_time": seconds,
        "num_requests": len(prompts),
        "total_num_tokens": num_in + num_out,
        "requests_per_second": len(prompts) / seconds,
        "tokens_per_second": (num_in + num_out) / seconds,
        "output_tokens_per_second": num_out / seconds,
        "prefix_cache_hit_rate": 100 * num_cached / num_in,
    }


def measure_latency(
    started: Started, batch: Prompts, n: int, warmups: int, repeats: int, profile: Path | None
) -> Result:
    """One batch from start to end, again and again. A profile holds one more, untimed."""
    latencies = []
    with progress_bar("Batches", warmups + repeats) as advance:
        for _ in range(warmups + repeats):
            latencies.append(_run(started, batch, n)[0])
            advance(1)
    del latencies[:warmups]
    if profile:
        with profile_into(profile):
            _run(started, batch, n)
    shares = (10, 25, 50, 75, 90, 99)
    return {
        "avg_latency": float(np.mean(latencies)),
        "latencies": latencies,
        "percentiles": {str(share): float(np.percentile(latencies, share)) for share in shares},
    }


def _run(
    started: Started, prompts: Prompts, n: int, shows_progress: bool = False
) -> tuple[float, int, int]:
    """From a cold prefix cache: the seconds, the tokens generated, and the tokens that hit."""
    engine: Engine = started.engine
    engine.scheduler.reset_prefix_cache()
    start, num_out, num_cached = time.perf_counter(), 0, 0
    for token_ids, output_len in prompts:
        params = SamplingParams(n=n, max_tokens=output_len, ignore_eos=True)
        engine.add(started.inputs.request({"prompt_token_ids": token_ids}, params, ""))
    with progress_bar(
        "Generating", n * sum(count for _, count in prompts), shows_progress
    ) as advance:
        while engine.has_work:
            engine.step()
            stats = engine.take_stats()
            num_out += stats.generated_tokens
            num_cached += stats.cached_prompt_tokens
            advance(stats.generated_tokens)
    return time.perf_counter() - start, num_out, num_cached
