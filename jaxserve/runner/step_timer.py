"""How long each step takes, for those who learn from that: the pacer and the draft length."""

import time
from collections import deque

from jaxserve.runner.executor import Executor


class StepTimer:
    """With overlap, a step's time runs from the end of the one before it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._starts: deque[float] = deque()
        self._last_finish, self._num_compiled, self._steps_to_ignore = 0.0, 0, 0

    def launching(self) -> None:
        self._starts.append(time.monotonic())

    def disturb(self) -> None:
        """The steps in flight, and the next, will wait for work that is not their own."""
        self._steps_to_ignore = max(self._steps_to_ignore, len(self._starts) + 1)

    def finished(self) -> float | None:
        """The seconds of the oldest step in flight. None if it was disturbed, as by a compile."""
        if self._executor.num_compiled != self._num_compiled:
            self._num_compiled = self._executor.num_compiled
            self.disturb()
        now = time.monotonic()
        start, self._last_finish = max(self._last_finish, self._starts.popleft()), now
        if self._steps_to_ignore:
            self._steps_to_ignore -= 1
            return None
        return now - start
