"""Tells the pacer how long each step took."""

import time
from collections import deque

from jaxserve.runner import LaunchedStep
from jaxserve.runner.executor import Executor
from jaxserve.scheduler import StepPlan
from jaxserve.scheduler.pacer import Pacer
from jaxserve.scheduler.step_cost import Work


class StepTimer:
    def __init__(self, pacer: Pacer, executor: Executor) -> None:
        self._pacer, self._executor = pacer, executor
        self._in_flight: deque[Work] = deque()
        self._last_finish, self._num_compiled, self._steps_to_ignore = 0.0, 0, 0

    def launched(self, plan: StepPlan, step: LaunchedStep) -> None:
        self._in_flight.append(Work.of(plan.chunks, self._pacer.padded(step.num_tokens)))
        if self._executor.num_compiled != self._num_compiled:
            self._num_compiled = self._executor.num_compiled
            self._steps_to_ignore = len(self._in_flight)

    def finished(self, step: LaunchedStep) -> None:
        now, work = time.monotonic(), self._in_flight.popleft()
        seconds, self._last_finish = now - max(self._last_finish, step.start_time), now
        if self._steps_to_ignore:
            self._steps_to_ignore -= 1
        else:
            self._pacer.cost.record(work, seconds)
