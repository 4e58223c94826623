"""Notices a step that never ends."""

import logging

from jaxserve.engine.loop import EngineLoop
from jaxserve.errors import EngineStoppedError

logger = logging.getLogger(__name__)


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
