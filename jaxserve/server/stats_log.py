"""A line in the log about what the engine has been doing."""

import logging
import time
from collections import Counter

from jaxserve.server.metrics import Metrics

logger = logging.getLogger(__name__)


class StatsLog:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._totals, self._time = metrics.totals(), time.monotonic()

    def write(self) -> None:
        """Rates are since the last call. An idle server writes nothing."""
        totals, now, state = self._metrics.totals(), time.monotonic(), self._metrics.latest
        new, seconds = Counter(totals) - Counter(self._totals), now - self._time
        self._totals, self._time = totals, now
        if not (new or state.num_running or state.num_waiting):
            return
        parts = [
            f"Prompt {new['prompt_tokens'] / seconds:.1f} tokens/s",
            f"output {new['generation_tokens'] / seconds:.1f} tokens/s",
            f"running {state.num_running}",
            f"waiting {state.num_waiting}",
            f"KV use {state.kv_cache_usage:.1%}",
        ]
        if queries := new["prefix_cache_queries"]:
            parts.append(f"prefix hit rate {new['prefix_cache_hits'] / queries:.1%}")
        if drafted := new["spec_decode_num_draft_tokens"]:
            parts.append(f"draft acceptance {new['spec_decode_num_accepted_tokens'] / drafted:.1%}")
        logger.info(", ".join(parts))
