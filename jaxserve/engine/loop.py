"""The thread that owns the engine. Other threads reach it through a queue of calls."""

import copy
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from jaxserve.config import Limits
from jaxserve.engine.engine import Engine
from jaxserve.engine.forks import is_forked
from jaxserve.engine.messages import EngineRequest, Failure, FromCore, Outputs, Update
from jaxserve.engine.metrics import EngineMetrics
from jaxserve.engine.stats import Stats
from jaxserve.errors import EngineStoppedError
from jaxserve.utils.profiling import host_phase
from jaxserve.weights.lora import Adapter

T = TypeVar("T")

logger = logging.getLogger(__name__)


Deliver = Callable[[FromCore], None]


class EngineLoop:
    """Steps an engine while it has work, and runs other threads' calls between the steps."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.observer: Callable[[Stats], None] | None = None
        """Called on the loop's thread, before clients hear of the same events."""
        self.stopped: Future[EngineStoppedError] = Future()
        """Resolves, once the loop has ended, to the error that says why."""
        self.busy_with: object | None = None
        """A new object for each step, and None while idle, so that a hang can be told."""
        self._engine = engine
        self._metrics, self._counting = EngineMetrics(limits), threading.Lock()
        self._owners: dict[int, Deliver] = {}  # By a request's key.
        self._calls: queue.SimpleQueue[tuple[Callable, Future] | None] = queue.SimpleQueue()
        self._when_idle: list[tuple[Callable, Future]] = []
        self._stopping = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="jaxserve-engine", daemon=True)
        self._thread.start()

    def submit(
        self, requests: list[EngineRequest], adapters: list[Adapter | None], owner: Deliver
    ) -> None:
        """The requests enter together, or none does. Their owner hears of each one's end."""
        keys = [request.key for request in requests]

        def add(engine: Engine) -> None:
            place = 0
            try:
                for request, adapter in zip(requests, adapters, strict=True):
                    engine.add(request, adapter, place)
                    place += request.params.n
            except Exception:
                for key in keys:
                    engine.abort(key)
                raise
            self._owners |= dict.fromkeys(keys, owner)

        def pass_on_failure(added: Future[None]) -> None:
            if isinstance(error := added.exception(), Exception):
                owner(Failure(keys, error))

        self.call(add).add_done_callback(pass_on_failure)

    def abort(self, keys: list[int]) -> None:
        self.call(lambda engine: self._abort(keys))

    def abort_all(self) -> None:
        self.call(lambda engine: self._abort(list(self._owners)))

    def read_metrics(self) -> EngineMetrics:
        with self._counting:
            return copy.deepcopy(self._metrics)

    def call(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run a function between steps."""
        future: Future[T] = Future()
        with self._stopping:
            if not self.stopped.done():
                self._calls.put((function, future))
                return future
        future.set_exception(self.stopped.result())
        return future

    def call_when_idle(self, function: Callable[[Engine], T]) -> Future[T]:
        """Run it once the requests submitted so far have ended. Later ones wait for it."""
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
        self._owners.clear()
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
                self._end_requests_if_torn()
                future.set_exception(error)

    def _end_requests_if_torn(self) -> None:
        try:
            self._engine.sleep_mode.require_whole_weights()
        except EngineStoppedError as error:
            owners, self._owners = self._owners, {}
            for key, owner in owners.items():
                self._engine.abort(key)
                owner(Failure([key], error))

    def _abort(self, keys: list[int]) -> None:
        self._deliver([update for key in keys for update in self._engine.abort(key)])

    def _deliver(self, updates: list[Update]) -> None:
        stats = self._engine.take_stats()
        with self._counting:
            self._metrics.observe(stats)
        if self.observer:
            self.observer(stats)
        by_owner = defaultdict(list)
        for update in updates:
            by_owner[self._owners[update.key]].append(update)
        for finished in stats.finished:
            if not self._engine.holds(finished.key):
                self._owners.pop(finished.key, None)
        for owner, its_updates in by_owner.items():
            owner(Outputs(its_updates))


def _fail(future: Future, error: BaseException) -> None:
    if future.set_running_or_notify_cancel():
        future.set_exception(error)
