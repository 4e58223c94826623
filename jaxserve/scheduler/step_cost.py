"""How long a step takes on this device, learnt from the steps that have run."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxserve.scheduler.plan import ScheduledChunk

_MEMORY = 0.95  # What a step leaves of those of its kind before it.
_SWEEPS = 12
_STEPS_TO_TRUST, _WORST_SURPRISE = 8, 2


class Work(NamedTuple):
    """Seconds are taken to be linear in these."""

    tokens: float
    steps: float
    decode_keys: float
    """Keys that decodes read, which memory limits."""
    prefill_pairs: float
    """Pairs of a query and a key in prefills, which arithmetic limits."""

    @staticmethod
    def of(chunks: Iterable[ScheduledChunk], num_tokens: int) -> "Work":
        keys = pairs = 0.0
        for chunk in chunks:
            if chunk.length == 1 + len(chunk.drafts):
                keys += chunk.start
            else:
                pairs += chunk.length * (chunk.start + chunk.length / 2)
        return Work(num_tokens, 1, keys, pairs)


class StepCost:
    """Least squares on relative error, with no rate below zero.

    Steps with and without prefill are forgotten apart, or a lull would erase what prefill costs.
    """

    def __init__(self) -> None:
        self.rates = Work(0, 0, 0, 0)
        self.most_tokens = 0
        self._moments = np.zeros((2, len(Work._fields), len(Work._fields) + 1))
        self._counts = [0, 0]

    def seconds(self, work: Work) -> float:
        return float(np.dot(self.rates, work))

    def record(self, work: Work, seconds: float) -> None:
        kind = int(work.prefill_pairs > 0)
        if self._counts[kind] >= _STEPS_TO_TRUST:  # One stall says little of the next step.
            seconds = min(seconds, _WORST_SURPRISE * self.seconds(work))
        self._counts[kind] += 1
        self.most_tokens = max(self.most_tokens, int(work.tokens))
        row = np.array([*work, seconds]) / max(seconds, 1e-6)
        self._moments[kind] = _MEMORY * self._moments[kind] + np.outer(row[:-1], row)
        equations, rates = self._moments.sum(axis=0).tolist(), list(self.rates)
        for _ in range(_SWEEPS):  # Coordinate descent, from the last answer.
            for index, (a, b, c, d, target) in enumerate(equations):
                if weight := equations[index][index]:
                    error = target - a * rates[0] - b * rates[1] - c * rates[2] - d * rates[3]
                    rates[index] = max(rates[index] + error / weight, 0)
        self.rates = Work(*rates)
