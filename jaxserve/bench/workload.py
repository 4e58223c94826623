"""What a benchmark sends, and when."""

import math
from typing import NamedTuple

import numpy as np

from jaxserve.text.tokenizer import Tokenizer


class BenchError(ValueError):
    """A benchmark can't run as asked."""


class BenchRequest(NamedTuple):
    prompt: str | list[int]
    prompt_len: int
    output_len: int
    lap: int = 0
    """How many times a data set that is too short has been gone through before."""
    messages: list | None = None
    """For a chat server, in place of the prompt."""
    ignores_eos: bool = False

    def token_ids(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.encode(self.prompt) if isinstance(self.prompt, str) else self.prompt


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Gamma-distributed gaps, scaled so that the last request goes at `count / rate` seconds."""
    if not (rate > 0 and burstiness > 0):
        raise BenchError(
            f"request rate and burstiness must be above 0, not {rate} and {burstiness}"
        )
    if math.isinf(rate):
        return [0.0] * count
    rng = np.random.default_rng(seed)
    gaps = np.ones(count) if math.isinf(burstiness) else rng.gamma(burstiness, size=count)
    times = np.cumsum(gaps + np.finfo(float).tiny)
    return (times / times[-1] * count / rate).tolist()
