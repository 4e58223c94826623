"""A histogram for one writer. prometheus_client's takes two locks for each value."""

import bisect
import itertools
from collections.abc import Sequence


class Histogram:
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


def one_two_five(lowest: float, highest: float) -> list[float]:
    """The bounds 1, 2, 5, 10, 20, ... and their tenths, within a range."""
    ladder = (float(f"{digit}e{power}") for power in range(-3, 9) for digit in (1, 2, 5))
    return [bound for bound in ladder if lowest <= bound <= highest]
