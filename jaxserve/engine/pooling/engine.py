"""One step of a pooling model: take whole inputs, launch them, and report the step before."""

import heapq
import itertools
import time
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxserve.engine.messages import EngineRequest, Update
from jaxserve.engine.stats import FinishedCompletion, Stats
from jaxserve.pooling.runner import PoolingRunner
from jaxserve.requests.pooling import Segments
from jaxserve.scheduler import FinishReason

_Rank = tuple[int, int]
_TURN = 32
"""So many of the inputs that came together go before those of a newcomer."""


class _Step(NamedTuple):
    requests: list[EngineRequest]
    vectors: Array
    launch_time: float


class PoolingEngine:
    """Has what `EngineLoop` needs of an `Engine`."""

    def __init__(self, runner: PoolingRunner, has_priorities: bool) -> None:
        self.runner, self._has_priorities = runner, has_priorities
        self._open: dict[int, EngineRequest] = {}
        self._waiting: list[tuple[_Rank, int, int]] = []  # A heap, with arrivals and keys.
        self._arrivals, self._turn = itertools.count(), 0
        self._in_flight: _Step | None = None
        self._stats = Stats()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._in_flight)

    def holds(self, key: int) -> bool:
        return key in self._open

    def add(self, request: EngineRequest, adapter: None = None, place: int = 0) -> None:
        rank = request.priority if self._has_priorities else 0, self._turn + place // _TURN
        self._open[request.key] = request
        heapq.heappush(self._waiting, (rank, next(self._arrivals), request.key))

    def abort(self, key: int) -> list[Update]:
        return [self._finish(key, "abort", time.monotonic())] if key in self._open else []

    def step(self) -> list[Update]:
        step, self._in_flight = self._in_flight, self._launch()
        if step is None:
            return []
        updates = []
        for request, vector in zip(step.requests, np.asarray(step.vectors), strict=False):
            self._stats.step_tokens += len(request.prompt_token_ids)
            if request.key in self._open:
                reason: FinishReason = "stop" if np.isfinite(vector).all() else "error"
                updates.append(self._finish(request.key, reason, step.launch_time, vector.copy()))
        return updates

    def take_stats(self) -> Stats:
        stats, self._stats = self._stats, Stats()
        running = self._in_flight.requests if self._in_flight else ()
        stats.num_running = sum(request.key in self._open for request in running)
        stats.num_waiting = len(self._open) - stats.num_running
        return stats

    def close(self) -> None:
        self.runner.executor.close()

    def _launch(self) -> _Step | None:
        limits, requests = self.runner.limits, list[EngineRequest]()
        room = limits.max_num_batched_tokens
        while self._waiting and len(requests) < limits.max_num_seqs:
            (_, turn), _, key = self._waiting[0]
            if request := self._open.get(key):
                if (room := room - len(request.prompt_token_ids)) < 0 and requests:
                    break
                requests.append(request)
                self._turn = max(self._turn, turn)
            heapq.heappop(self._waiting)
        if not requests:
            return None
        batch = [(own.prompt_token_ids, own.segments or Segments()) for own in requests]
        now = time.monotonic()
        return _Step(requests, self.runner.launch(batch), now)

    def _finish(
        self, key: int, reason: FinishReason, launch_time: float, vector: np.ndarray | None = None
    ) -> Update:
        request, now = self._open.pop(key), time.monotonic()
        if reason == "stop":
            self._stats.prompt_tokens += len(request.prompt_token_ids)
        finished = FinishedCompletion(
            key=key,
            index=0,
            n=1,
            prompt_token_ids=request.prompt_token_ids,
            max_tokens=0,
            cache_roots=(None, None),
            arrival_time=request.arrival_time,
            reason=reason,
            num_generated=0,
            queue_time=launch_time - request.arrival_time,
            prefill_time=now - launch_time,
            decode_time=0,
        )
        self._stats.finished.append(finished)
        cause = "the model's output was not finite" if reason == "error" else None
        return Update(key, 0, [], "", None, reason, cause, 0, None, 0, pooled=vector)
