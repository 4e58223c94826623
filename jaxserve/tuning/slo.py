"""Targets for tail latency."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxserve.bench.summary import LATENCIES
from jaxserve.errors import StartupError

Latencies = Mapping[str, list[float]]
"""Milliseconds, by the names in `LATENCIES`."""

_FORM = re.compile(r"(\w+):p(\d+(?:\.\d+)?):(\d+(?:\.\d+)?)(?:ms)?")


class Slo(NamedTuple):
    latency: str
    percentile: float
    limit: float

    @staticmethod
    def parse(text: str) -> "Slo":
        match = _FORM.fullmatch(text.strip().lower())
        if not (match and match[1] in LATENCIES and float(match[2]) <= 100 and float(match[3])):
            names = ", ".join(LATENCIES)
            raise StartupError(f"--slo takes the likes of ttft:p95:500, on {names}; not {text!r}")
        return Slo(match[1], float(match[2]), float(match[3]))

    @property
    def name(self) -> str:
        return f"{self.latency.upper()} p{self.percentile:g}"

    @property
    def least_samples(self) -> int:
        """With fewer, the percentile lies beyond the worst one."""
        return math.ceil(round(100 / (100 - self.percentile), 6)) if self.percentile < 100 else 1

    def value(self, runs: Sequence[Latencies]) -> float:
        values = [value for run in runs for value in run[self.latency]]
        return float(np.percentile(values or [0], self.percentile))


def worst_ratio(slos: Sequence[Slo], runs: Sequence[Latencies]) -> float:
    """At most 1 if every target is met."""
    return max(slo.value(runs) / slo.limit for slo in slos)
