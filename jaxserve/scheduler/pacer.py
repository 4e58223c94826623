"""Sizes each step's prefill to hold running streams to a gap, and shares it among the prompts."""

import math
from collections import abc, deque
from typing import NamedTuple

from jaxserve.config import Limits
from jaxserve.requests.sequence import Sequence
from jaxserve.scheduler.plan import ScheduledChunk
from jaxserve.scheduler.step_cost import StepCost, Work

_AIM = 0.95  # Of the target, since steps vary.
_LEAST_SHARE = 0.1  # Of a step whose decodes alone overrun the target, so that prompts still move.
_OLDEST_SHARE = 0.25
_FIRST_TRY = 16  # Tokens. A step is at most this and twice the largest that has been timed.

Quotas = dict[Sequence, int]
"""The most tokens that each prompt may compute in a step."""


class Prefill(NamedTuple):
    sequence: Sequence
    start: int
    length: int
    """What is left of it."""


class Pacer:
    def __init__(
        self, target_seconds: float, limits: Limits, padded_sizes: abc.Sequence[int]
    ) -> None:
        """`padded_sizes` are the token buckets, on a device where padding takes time."""
        self._target, self._limits, self._sizes = target_seconds, limits, padded_sizes
        self.cost = StepCost()
        self._in_flight: deque[Work] = deque()

    def launching(self, chunks: list[ScheduledChunk]) -> None:
        num_tokens = self.padded(sum([chunk.length for chunk in chunks]))
        self._in_flight.append(Work.of(chunks, num_tokens))

    def finished(self, seconds: float | None) -> None:
        """Learns from the oldest step in flight, unless its time is unknown."""
        work = self._in_flight.popleft()
        if seconds is not None:
            self.cost.record(work, seconds)

    def padded(self, num_tokens: int) -> int:
        return next((size for size in self._sizes if size >= num_tokens), num_tokens)

    def share(self, decodes: Work, prefills: list[Prefill]) -> Quotas:
        """The oldest prompt gets a part, so that it can't starve. The rest goes shortest first."""
        if not prefills:
            return {}
        tokens, seconds = self._limits.max_num_batched_tokens - int(decodes.tokens), math.inf
        if decodes.tokens:
            tokens = min(tokens, _FIRST_TRY + 2 * self.cost.most_tokens)
            taken = self.cost.seconds(decodes)
            seconds = max(_AIM * self._target - taken, _LEAST_SHARE * taken)
        quotas = self._deal(prefills, tokens, seconds)
        total = decodes.tokens + sum(quotas.values())
        filled = max((size for size in self._sizes if size <= total), default=0)
        if filled > decodes.tokens and self._overruns(
            total, seconds - self._spent(quotas, prefills)
        ):
            return self._deal(prefills, filled - int(decodes.tokens), seconds)
        return quotas

    def _deal(self, prefills: list[Prefill], tokens: int, seconds: float) -> Quotas:
        oldest = min(prefills, key=lambda prefill: prefill.sequence.rank)
        shortest_first = sorted(prefills, key=lambda p: (p.sequence.rank.priority, p.length))
        quotas: Quotas = {}
        for (sequence, start, length), part in [
            (oldest, _OLDEST_SHARE),
            *((prefill, 1) for prefill in shortest_first),
        ]:
            had = quotas.get(sequence, 0)
            most = min(length - had, math.ceil(part * tokens))
            count = self._affordable(start + had, most, part * seconds)
            count = max(count, min(most, 1)) if part < 1 else count
            if count:
                quotas[sequence] = had + count
                tokens, seconds = tokens - count, seconds - self._seconds(start + had, count)
        return quotas

    def _affordable(self, start: int, most: int, seconds: float) -> int:
        if self._seconds(start, most) <= seconds:
            return most
        # The positive root of `_seconds`, which is a quadratic.
        curve, seconds = self.cost.rates.prefill_pairs, max(seconds, 0)
        slope = self.cost.rates.tokens + curve * start
        return int(2 * seconds / (slope + math.sqrt(slope**2 + 2 * curve * seconds) or math.inf))

    def _seconds(self, start: int, count: int) -> float:
        rates = self.cost.rates
        return count * (rates.tokens + rates.prefill_pairs * (start + count / 2))

    def _spent(self, quotas: Quotas, prefills: list[Prefill]) -> float:
        return sum(self._seconds(p.start, quotas.get(p.sequence, 0)) for p in prefills)

    def _overruns(self, num_tokens: float, seconds_left: float) -> bool:
        """Whether the padding of its bucket would take more than that."""
        return (self.padded(int(num_tokens)) - num_tokens) * self.cost.rates.tokens > seconds_left
