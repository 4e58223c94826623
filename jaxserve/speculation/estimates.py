"""Running estimates of what drafts gain and what steps cost."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

import numpy as np

_FIRST_GUESS = 0.7
_GUESS_WEIGHT = 2
_MEMORY = 0.96  # What a step with drafts leaves of the counts before it.
_TIMINGS_KEPT = 7
_GAP_THAT_RESTARTS = 24  # Steps. After this, one new timing says more than several old ones.
_TIMING_LIFE = 128  # Steps. Contexts grow, and a shared machine's speed drifts.


class Acceptance:
    """At each depth, how often a draft is accepted if those before it were."""

    def __init__(self, max_drafts: int) -> None:
        self._tried = [0.0] * max_drafts
        self._accepted = [0.0] * max_drafts

    def record(self, outcomes: Iterable[tuple[int, int]]) -> None:
        """One step's (drafted, accepted) counts."""
        self._tried = [count * _MEMORY for count in self._tried]
        self._accepted = [count * _MEMORY for count in self._accepted]
        for drafted, accepted in outcomes:
            for depth in range(min(accepted + 1, drafted)):
                self._tried[depth] += 1
                self._accepted[depth] += depth < accepted

    def expected(self) -> list[float]:
        """The tokens that 0, 1, 2, ... drafts add. A depth seldom tried is like the one before."""
        totals, rate, chance = [0.0], _FIRST_GUESS, 1.0
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rate = (accepted + _GUESS_WEIGHT * rate) / (tried + _GUESS_WEIGHT)
            chance *= rate
            totals.append(totals[-1] + chance)
        return totals


class StepCosts:
    """The target's seconds against a step's tokens, from every step that has run, prefill too."""

    def __init__(self) -> None:
        self._timings: dict[int, deque[tuple[int, float]]] = {}
        self._last_seen: dict[int, int] = {}
        self._num_steps = 0
        self._tokens: list[float] = [1]
        self._seconds: list[float] = [1]

    def record(self, num_tokens: int, seconds: float) -> None:
        self._num_steps += 1
        size = _size_class(num_tokens)
        if self._num_steps - self._last_seen.get(size, 0) > _GAP_THAT_RESTARTS:
            self._timings.pop(size, None)
        self._timings.setdefault(size, deque(maxlen=_TIMINGS_KEPT)).append((num_tokens, seconds))
        self._last_seen[size] = self._num_steps
        self._tokens, self._seconds = [], []
        for size in sorted(self._timings, reverse=True):
            # The largest stays, as the one measure of what a token costs on a busy device.
            if self._tokens and self._num_steps - self._last_seen[size] > _TIMING_LIFE:
                del self._timings[size]
                continue
            tokens, times = zip(*self._timings[size], strict=True)
            self._tokens.insert(0, statistics.median_low(tokens))
            self._seconds.insert(0, min([statistics.median_low(times), *self._seconds[:1]]))

    def knows(self, num_tokens: int) -> bool:
        return _size_class(num_tokens) in self._timings

    def knows_beyond(self, num_tokens: int) -> bool:
        return self._tokens[-1] > num_tokens

    def seconds(self, num_tokens: float) -> float:
        if num_tokens > self._tokens[-1]:
            return num_tokens * self.seconds_per_token
        return float(np.interp(num_tokens, self._tokens, self._seconds))

    @property
    def seconds_per_token(self) -> float:
        return self._seconds[-1] / self._tokens[-1]


def _size_class(num_tokens: int) -> int:
    return round(2 * math.log2(num_tokens))
