"""What the step loop tells an observer, such as the server's metrics. Times are in seconds."""

import time
from dataclasses import dataclass, field

from jaxserve.engine.job import Job, Update
from jaxserve.engine.sample import Sample
from jaxserve.scheduler import FinishReason, Scheduler


@dataclass(frozen=True, kw_only=True)
class FinishedSample:
    job: Job
    index: int
    reason: FinishReason
    num_generated: int
    queue_time: float
    prefill_time: float
    decode_time: float


@dataclass(kw_only=True)
class Stats:
    """The first group is the present state, the second totals since start-up, and the rest what
    has happened since the last report. A prompt counts once, whatever its `n`."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0
    sleep_level: int | None = None

    total_preemptions: int = 0
    total_prefix_queries: int = 0
    total_prefix_hits: int = 0
    total_host_queries: int = 0
    total_host_hits: int = 0

    step_tokens: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    draft_outcomes: list[tuple[int, int]] = field(default_factory=list)
    """For each time that a request had drafts: how many, and how many were accepted."""
    first_token_latencies: list[float] = field(default_factory=list)
    inter_token_latencies: list[float] = field(default_factory=list)
    finished: list[FinishedSample] = field(default_factory=list)


@dataclass(slots=True)
class _Times:
    admitted: float
    first_token: float | None = None
    last_token: float = 0


class StatsRecorder:
    def __init__(self) -> None:
        self._stats = Stats()
        self._times: dict[Sample, _Times] = {}

    def admitted(self, sample: Sample) -> None:
        self._times.setdefault(sample, _Times(time.monotonic()))

    def stepped(self, num_tokens: int, draft_outcomes: list[tuple[int, int]]) -> None:
        self._stats.draft_outcomes += draft_outcomes
        self._stats.step_tokens += num_tokens

    def updated(self, sample: Sample, update: Update, now: float) -> None:
        stats, job = self._stats, sample.job
        times = self._times.get(sample) or _Times(now)
        if times.first_token is None:
            times.first_token = now
            if update.finish_reason not in ("abort", "error"):
                stats.first_token_latencies.append(now - job.arrival_time)
                if sample.index == 0:
                    stats.prompt_tokens += len(job.prompt_token_ids)
                    stats.cached_prompt_tokens += update.num_cached_tokens
        elif update.token_ids:
            stats.inter_token_latencies.append(now - times.last_token)
        times.last_token = now
        stats.generated_tokens += len(update.token_ids)
        if update.finish_reason:
            self._times.pop(sample, None)
            finished = FinishedSample(
                job=job,
                index=sample.index,
                reason=update.finish_reason,
                num_generated=sample.num_reported,
                queue_time=times.admitted - job.arrival_time,
                prefill_time=times.first_token - times.admitted,
                decode_time=now - times.first_token,
            )
            stats.finished.append(finished)

    def take(self, scheduler: Scheduler, sleep_level: int | None) -> Stats:
        stats, self._stats = self._stats, Stats()
        stats.num_running, stats.num_waiting = len(scheduler.running), len(scheduler.waiting)
        stats.kv_cache_usage, stats.sleep_level = scheduler.pool.usage, sleep_level
        stats.total_preemptions = scheduler.num_preemptions
        stats.total_prefix_queries = scheduler.cache.queried_tokens
        stats.total_prefix_hits = scheduler.cache.hit_tokens
        stats.total_host_queries = scheduler.blocks.host.queried_tokens
        stats.total_host_hits = scheduler.blocks.host.hit_tokens
        return stats
