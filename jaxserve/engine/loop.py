"""The thread that owns the engine. Other threads reach it through a queue of calls."""

import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import accumulate
from typing import TypeVar

from jaxserve.engine.core import Engine
from jaxserve.engine.forks import is_forked, refuse_after_fork
from jaxserve.engine.job import Job, Listener, Update
from jaxserve.engine.stats import Stats
from jaxserve.errors import EngineStoppedError
from jaxserve.utils.profiling import host_phase

T = TypeVar("T")

logger = logging.getLogger(__name__)


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self.observer: Callable[[Stats], None] | None = None
        """Called on the loop's thread, before callers hear of the same events."""
        self.stopped: Future[EngineStoppedError] = Future()
        """Resolves, once the loop has ended, to the error that says why."""
        self.busy_with: object | None = None
        """A new object for each step, and None while idle, so that a hang can be told."""
        self._engine = engine
        self._listeners: dict[Job, Listener] = {}
        self._calls: queue.SimpleQueue[tuple[Callable, Future] | None] = queue.SimpleQueue()
        self._when_idle: list[tuple[Callable, Future]] = []
        self._stopping = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="jaxserve-engine", daemon=True)
        self._thread.start()

    def submit(
        self,
        jobs: Sequence[Job],
        listener: Listener,
        on_refusal: Callable[[Exception], None] | None = None,
    ) -> None:
        """The jobs enter together, or none does. The listener hears of each one's end.

        If they can't enter, `on_refusal` is told, or else the listener, which may have other jobs.
        """

        def add(engine: Engine) -> None:
            try:
                places = accumulate((job.params.n for job in jobs), initial=0)
                for job, place in zip(jobs, places, strict=False):
                    engine.add(job, place)
            except Exception:
                for job in jobs:
                    engine.abort(job)
                raise
            self._listeners |= dict.fromkeys(jobs, listener)

        def pass_on_failure(added: Future[None]) -> None:
            if isinstance(error := added.exception(), Exception):
                (on_refusal or listener)(error)

        self.call(add).add_done_callback(pass_on_failure)

    def abort(self, jobs: Sequence[Job]) -> None:
        self.call(lambda engine: self._deliver([u for job in jobs for u in engine.abort(job)]))

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run a function between steps."""
        refuse_after_fork()
        future: Future[T] = Future()
        with self._stopping:
            if not self.stopped.done():
                self._calls.put((function, future))
                return future
        future.set_exception(self.stopped.result())
        return future

    def call_when_idle(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run it once the jobs submitted so far have ended. Later ones wait for it."""
        future: Future[T] = Future()

        def hold(engine: Engine) -> None:
            engine.scheduler.hold()
            with self._stopping:
                if self.stopped.done():
                    raise self.stopped.result()
                self._when_idle.append((function, future))

        def pass_on_failure(held: Future[None]) -> None:
            if error := held.exception():
                _fail(future, error)

        self.call(hold).add_done_callback(pass_on_failure)
        return future

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self, timeout: float | None = None) -> None:
        if is_forked():  # The engine is the parent's.
            return
        self._calls.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)
            self.abandon(EngineStoppedError("the engine is closed"))

    def abandon(self, error: EngineStoppedError) -> None:
        """Fail every open and later request, from any thread, even if a step never returns."""
        with self._stopping:
            if self.stopped.done():
                return
            self.stopped.set_result(error)
            waiting, self._when_idle = self._when_idle, []
        for _, future in waiting:
            _fail(future, error)
        for listener in set(self._listeners.copy().values()):
            listener(error)
        with suppress(queue.Empty):
            while True:
                if call := self._calls.get_nowait():
                    _fail(call[1], error)
        self._calls.put(None)

    def _run(self) -> None:
        error = EngineStoppedError("the engine is closed")
        try:
            while self._take_calls():
                self.busy_with = object()
                updates = self._engine.step()
                with host_phase("deliver"):
                    self._deliver(updates)
        except Exception as cause:
            logger.exception("The step loop failed")
            error = EngineStoppedError(f"the step loop failed: {cause!r}")
        self.abandon(error)
        self._listeners.clear()
        self._engine.close()

    def _take_calls(self) -> bool:
        """Run what is queued, and wait for more while there is no work. False once closed."""
        while not (self._calls.empty() and self._engine.has_work):
            self.busy_with = None
            if self._when_idle and not self._engine.has_work:
                self._run_idle_calls()
            elif call := self._calls.get():
                self._run_call(*call)
                del call  # It may hold a caller's arrays.
            else:
                return False
        return True

    def _run_idle_calls(self) -> None:
        with self._stopping:
            calls, self._when_idle = self._when_idle, []
        for call in calls:
            self._run_call(*call)
        if self._engine.sleep_mode.sleep_level is None:
            self._engine.scheduler.resume()
        self._deliver([])

    def _run_call(self, function: Callable, future: Future) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(self._engine))
            except Exception as error:
                self._end_jobs_if_torn()
                future.set_exception(error)

    def _end_jobs_if_torn(self) -> None:
        try:
            self._engine.sleep_mode.require_whole_weights()
        except EngineStoppedError as error:
            listeners, self._listeners = self._listeners, {}
            for job in listeners:
                self._engine.abort(job)
            for listener in set(listeners.values()):
                listener(error)

    def _deliver(self, updates: list[Update]) -> None:
        stats = self._engine.take_stats()
        if self.observer:
            self.observer(stats)
        by_listener = defaultdict(list)
        for update in updates:
            by_listener[self._listeners[update.job]].append(update)
        for update in updates:
            if update.finish_reason and not self._engine.holds(update.job):
                self._listeners.pop(update.job, None)
        for listener, its_updates in by_listener.items():
            listener(its_updates)


def _fail(future: Future, error: BaseException) -> None:
    if future.set_running_or_notify_cancel():
        future.set_exception(error)
