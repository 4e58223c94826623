"""Notes what happens to each completion and when, for `Stats`."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from jaxserve.engine.completion import Completion
from jaxserve.engine.messages import EngineRequest, Update
from jaxserve.engine.stats import FinishedCompletion, Stats
from jaxserve.scheduler import Scheduler, Sequence


@dataclass(slots=True)
class _Times:
    admitted: float
    first_token: float | None = None
    last_token: float = 0


class StatsRecorder:
    def __init__(self) -> None:
        self._stats = Stats()
        self._times: dict[Completion, _Times] = {}
        self._ended: dict[int, list[FinishedCompletion]] = {}
        """By key, for each request that has other samples still open."""
        self._adapter_uses: Counter[str] = Counter()
        """By name, how many open samples have each adapter."""

    def added(self, request: EngineRequest) -> None:
        if request.lora:
            self._adapter_uses[request.lora.lora_name] += request.params.n

    def admitted(self, completion: Completion) -> None:
        self._times.setdefault(completion, _Times(time.monotonic()))

    def stepped(self, num_tokens: int, draft_outcomes: list[tuple[int, int]]) -> None:
        self._stats.draft_outcomes += draft_outcomes
        self._stats.step_tokens += num_tokens

    def updated(self, completion: Completion, update: Update, now: float) -> None:
        stats, request = self._stats, completion.request
        times = self._times.get(completion) or _Times(now)
        if times.first_token is None:
            times.first_token = now
            if update.finish_reason not in ("abort", "error"):
                stats.first_token_latencies.append(now - request.arrival_time)
                if completion.index == 0:
                    stats.prompt_tokens += len(request.prompt_token_ids)
                    stats.cached_prompt_tokens += update.num_cached_tokens
        elif update.token_ids:
            stats.inter_token_latencies.append(now - times.last_token)
        times.last_token = now
        stats.generated_tokens += len(update.token_ids)
        if update.finish_reason:
            self._times.pop(completion, None)
            adapter = completion.adapter
            finished = FinishedCompletion(
                key=request.key,
                index=completion.index,
                n=request.params.n,
                prompt_token_ids=request.prompt_token_ids,
                max_tokens=request.max_len - len(request.prompt_token_ids),
                cache_roots=(request.cache_salt, adapter.digest if adapter else None),
                arrival_time=request.arrival_time,
                reason=update.finish_reason,
                num_generated=completion.num_reported,
                queue_time=times.admitted - request.arrival_time,
                prefill_time=times.first_token - times.admitted,
                decode_time=now - times.first_token,
            )
            self._finished(request, finished)

    def take(
        self,
        scheduler: Scheduler,
        completions: Mapping[Sequence, Completion],
        sleep_level: int | None,
    ) -> Stats:
        stats, self._stats = self._stats, Stats()
        if self._adapter_uses:
            loras = (completions[sequence].request.lora for sequence in scheduler.running)
            running = Counter(lora.lora_name for lora in loras if lora)
            stats.running_adapters = tuple(sorted(running))
            stats.waiting_adapters = tuple(sorted(self._adapter_uses - running))
        stats.num_running, stats.num_waiting = len(scheduler.running), len(scheduler.waiting)
        stats.kv_cache_usage, stats.sleep_level = scheduler.cache.pool.usage, sleep_level
        stats.num_state_blocks = scheduler.cache.pool.num_state_blocks
        stats.total_preemptions = scheduler.num_preemptions
        stats.total_prefix_queries = scheduler.cache.prefixes.queried_tokens
        stats.total_prefix_hits = scheduler.cache.prefixes.hit_tokens
        stats.total_host_queries = scheduler.cache.host.queried_tokens
        stats.total_host_hits = scheduler.cache.host.hit_tokens
        return stats

    def _finished(self, request: EngineRequest, finished: FinishedCompletion) -> None:
        self._stats.finished.append(finished)
        if request.lora:
            self._adapter_uses -= Counter([request.lora.lora_name])
        samples = self._ended.setdefault(request.key, [])
        samples.append(finished)
        if len(samples) == request.params.n:
            del self._ended[request.key]
            if all(sample.reason not in ("abort", "error") for sample in samples):
                self._stats.longest_outputs.append(max(sample.num_generated for sample in samples))
