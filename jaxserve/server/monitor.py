"""Watches a served core from its own process: for a hang, for the log, and for a trace."""

import itertools
import logging
import threading
import time
from collections import Counter

from jaxserve.engine.loop import EngineLoop
from jaxserve.errors import EngineStoppedError
from jaxserve.server.options import ServerOptions
from jaxserve.server.trace_recorder import TraceRecorder

logger = logging.getLogger(__name__)

_STEP_TIMEOUT = 300
_TICK_SECONDS, _TICKS_PER_LINE = 0.1, 50


class Monitor:
    """Runs on a thread until it is closed."""

    def __init__(self, loop: EngineLoop, options: ServerOptions, block_size: int) -> None:
        self._watchdog = Watchdog(loop, options.step_timeout or _STEP_TIMEOUT)
        self._stats_log = StatsLog(loop) if options.logs_stats else None
        self._recorder = None
        if options.trace_file:
            self._recorder = TraceRecorder(options.trace_file, block_size)
            loop.observer = self._recorder.observe
        self._is_closed = threading.Event()
        threading.Thread(target=self._run, name="jaxserve-monitor", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        if self._recorder:
            self._recorder.close()

    def _run(self) -> None:
        for tick in itertools.count(1):
            if self._is_closed.wait(_TICK_SECONDS):
                return
            self._watchdog.tick(_TICK_SECONDS)
            if self._stats_log and tick % _TICKS_PER_LINE == 0:
                self._stats_log.write()


class Watchdog:
    """Counts its ticks, not the clock, so that a process that was suspended doesn't seem hung."""

    def __init__(self, loop: EngineLoop, timeout: float) -> None:
        self._loop, self._timeout = loop, timeout
        self._step: object | None = None
        self._waited = 0.0

    def tick(self, seconds: float) -> None:
        step = self._loop.busy_with
        self._waited = self._waited + seconds if step and step is self._step else 0
        self._step = step
        if self._waited > self._timeout and not self._loop.stopped.done():
            cause = f"the step loop hung: a step took over {self._timeout:g} s (--step-timeout)"
            logger.error("Stopping, since %s", cause)
            self._loop.abandon(EngineStoppedError(cause))


class StatsLog:
    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop
        self._totals, self._time = loop.read_metrics().counters(), time.monotonic()

    def write(self) -> None:
        """Rates are since the last call. An idle server writes nothing."""
        metrics, now = self._loop.read_metrics(), time.monotonic()
        totals, state = metrics.counters(), metrics.latest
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
