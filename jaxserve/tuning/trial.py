"""What one server did with a part of the trace, and whether that beats another's."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxserve.tuning.slo import Latencies, Slo, worst_ratio

LEAST_GAIN = 0.1
"""A machine's speed drifts between trials, by more than repeats within one show."""


@dataclass(kw_only=True)
class Trial:
    runs: list[Latencies] = field(default_factory=list)
    failure: str | None = None
    hit_rate: float = 0
    requests_per_second: float = 0
    is_short_of_memory: bool = False
    token_budget: int = 0
    pool_tokens: int = 0

    @property
    def mean_latencies(self) -> list[float]:
        """Each run's, from a request's arrival to its last token."""
        return [statistics.fmean(run["e2el"]) for run in self.runs]

    @property
    def decode_share(self) -> float:
        first, whole = (sum(sum(run[name]) for run in self.runs) for name in ("ttft", "e2el"))
        return 1 - first / whole if whole else 0

    def meets(self, slos: Sequence[Slo]) -> bool:
        return not self.failure and worst_ratio(slos, self.runs) <= 1


def judge(best: Trial, new: Trial, slos: Sequence[Slo]) -> tuple[bool, str]:
    """Whether to keep the change that made `new` of `best`, and why."""
    if new.failure:
        return False, f"It failed: {new.failure}"
    if best.failure:
        return True, "It served the load, which the settings before it did not."
    old_miss, new_miss = (worst_ratio(slos, trial.runs) for trial in (best, new))
    means = best.mean_latencies, new.mean_latencies
    old_mean, new_mean = map(statistics.fmean, means)
    figures = (
        f"Mean latency went from {old_mean:,.0f} to {new_mean:,.0f} ms, "
        f"and the worst tail from {old_miss:.2f} to {new_miss:.2f} times its target."
    )
    tails = ([worst_ratio(slos, [run]) for run in trial.runs] for trial in (best, new))
    if old_miss > 1 and is_clearly_lower(*tails):
        return True, f"It {'meets' if new_miss <= 1 else 'comes closer to'} the target. {figures}"
    if new_miss > max(old_miss, 1):
        return False, f"It misses the target{' by more' if old_miss > 1 else ''}. {figures}"
    if is_clearly_lower(*means):
        return True, f"It is faster, clear of the noise. {figures}"
    return False, f"No gain stands clear of the noise. {figures}"


def is_clearly_lower(old: Sequence[float], new: Sequence[float]) -> bool:
    """Every new run beats every old one, and by a margin on average."""
    return max(new) < min(old) and statistics.fmean(new) <= (1 - LEAST_GAIN) * statistics.fmean(old)
