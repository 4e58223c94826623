"""The engine's core: it takes clients' messages, and owns the step loop and the adapters."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxserve.engine import messages
from jaxserve.engine.adapters import AdapterMaker
from jaxserve.engine.engine import Engine
from jaxserve.engine.forks import refuse_after_fork
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.messages import EngineRequest, FromCore, ToCore
from jaxserve.engine.reloading import Reloader
from jaxserve.engine.startup import Started
from jaxserve.utils.profiling import profile_into
from jaxserve.weights.params import Params


class EngineCore:
    """Serves any number of clients, in this process or in others.

    Args:
        started: the engine, which from now on only the core's own thread may touch.
    """

    def __init__(self, started: Started) -> None:
        self.started, self.engine, self.adapters = started, started.engine, started.adapters
        self.inputs = started.inputs
        self.loop = EngineLoop(started.engine, started.limits)
        self._adapter_maker = AdapterMaker(started.engine.runner)
        self._reloader = Reloader(started, self.loop)
        self._profile: ExitStack | None = None
        self._chores = ThreadPoolExecutor(1, thread_name_prefix="jaxserve-chore")
        self._preparers = ThreadPoolExecutor(thread_name_prefix="jaxserve-prepare")

    def connect(self, deliver: Callable[[FromCore], None]) -> Callable[[ToCore], None]:
        """Adds a client.

        Args:
            deliver: takes the core's messages, on any thread, and must not block.

        Returns:
            The function that takes the client's messages. It doesn't wait for a step.
        """
        self.loop.stopped.add_done_callback(lambda done: deliver(messages.Stopped(done.result())))
        return _Connection(self, deliver).receive

    def close(self, timeout: float | None = None) -> None:
        """Stops the step loop and frees the device's memory. Open requests get an error."""
        self.loop.close(timeout)
        self.adapters.clear()

    def add(self, requests: list[EngineRequest], deliver: Callable[[FromCore], None]) -> Future:
        """Returns a future that resolves once they are in the step loop's queue."""

        def prepare_and_submit() -> None:
            for request in requests:
                if request.constraint and not request.constraint.is_compiled:
                    request.constraint.compile(self.started.inputs.grammar_compiler)
            adapters = [self.adapters.find(request.lora) for request in requests]
            self.loop.submit(requests, adapters, deliver)

        if any(map(_is_slow_to_prepare, requests)):
            return self._preparers.submit(prepare_and_submit)
        return at_once(prepare_and_submit)

    def answer(self, call: messages.Call) -> Future:
        loop, engine, adapters = self.loop, self.engine, self.adapters
        match call:
            case messages.GetStatus():
                status = engine.runner.weight_version, engine.sleep_mode.sleep_level
                return at_once(messages.Status, *status)
            case messages.GetMetrics():
                return at_once(loop.read_metrics)
            case messages.ResetPrefixCache():
                return loop.call(lambda engine: engine.scheduler.reset_prefix_cache())
            case messages.CompileAll():
                return loop.call(lambda engine: engine.runner.executor.compile_all())
            case messages.StartProfile():
                return self._chores.submit(self._start_profile, call.folder)
            case messages.StopProfile():
                return self._chores.submit(self._stop_profile)
            case messages.ListAdapters():
                return at_once(adapters.sources)
            case messages.LoadAdapter():
                return self._chores.submit(adapters.load, call.name, call.path, call.replaces)
            case messages.UnloadAdapter():
                return at_once(adapters.unload, call.name)
            case messages.HoldAdapter():
                return at_once(adapters.hold, call.name, call.key)
            case messages.ReleaseAdapter():
                return at_once(adapters.release, call.hold)
            case messages.UpdateAdapter():
                return at_once(self._update_adapter, call)
            case messages.ReadWeights():
                return loop.call(partial(_read_weights, to_host=call.to_host))
            case messages.UpdateWeights(arrays=arrays):
                schedule: Callable = loop.call_when_idle if call.waits else loop.call
                return schedule(lambda engine: engine.sleep_mode.write_weights(arrays))
            case messages.Sleep(level=level):
                if call.aborts:
                    loop.abort_all()
                return loop.call_when_idle(lambda engine: engine.sleep_mode.sleep(level))
            case messages.IsAsleep():
                return loop.call(lambda engine: engine.sleep_mode.sleep_level is not None)
            case messages.WakeUp(only_weights=only_weights):
                load = self._reloader.load_latest if call.reloads else None
                return loop.call_when_idle(
                    lambda engine: engine.sleep_mode.wake_up(load, only_weights)
                )
            case messages.ReloadWeights():
                return loop.call(
                    lambda engine: engine.sleep_mode.reload_weights(self._reloader.load_latest)
                )
            case messages.LoadCheckpoint():
                return self._reloader.load(call.path)
        raise TypeError(f"the core has no answer to {type(call).__name__}")

    def _update_adapter(self, call: messages.UpdateAdapter) -> None:
        self.adapters.put(call.name, self._adapter_maker.make(call.params, call.scale), call.name)

    def _start_profile(self, folder: Path) -> bool:
        if self._profile is not None:
            return False
        recording = ExitStack()
        recording.enter_context(profile_into(folder))
        self._profile = recording
        return True

    def _stop_profile(self) -> bool:
        recording, self._profile = self._profile, None
        if recording is None:
            return False
        recording.close()
        return True


class _Connection:
    """The core's end of one client's messages."""

    def __init__(self, core: EngineCore, deliver: Callable[[FromCore], None]) -> None:
        self._core, self._deliver = core, deliver
        self._pending: dict[int, Future] = {}
        """By key, the calls that are unanswered and the requests that are being prepared."""

    def receive(self, message: ToCore) -> None:
        refuse_after_fork()
        match message:
            case messages.AddRequests(requests):
                keys = [request.key for request in requests]
                self._watch(keys, self._core.add(requests, self._deliver), has_reply=False)
            case messages.AbortRequests(keys):
                if adding := self._pending.get(keys[0]):  # The abort must not overtake it.
                    adding.add_done_callback(lambda _: self._core.loop.abort(keys))
                else:
                    self._core.loop.abort(keys)
            case messages.CancelCall(key):
                if answering := self._pending.get(key):
                    answering.cancel()
            case messages.Call():
                self._watch([message.key], self._core.answer(message), has_reply=True)

    def _watch(self, keys: list[int], work: Future, has_reply: bool) -> None:
        def report(done: Future) -> None:
            for key in keys:
                del self._pending[key]
            if done.cancelled():
                return
            if isinstance(error := done.exception(), Exception):
                self._deliver(messages.Failure(keys, error))
            elif has_reply:
                self._deliver(messages.Reply(keys[0], done.result()))

        self._pending |= dict.fromkeys(keys, work)
        work.add_done_callback(report)


def _is_slow_to_prepare(request: EngineRequest) -> bool:
    """Whether it may have a folder to read, or a grammar from another process to compile."""
    has_folder = request.lora is not None and request.lora.lora_path is not None
    return has_folder or (request.constraint is not None and not request.constraint.is_compiled)


def _read_weights(engine: Engine, to_host: bool) -> Params:
    if to_host:
        return engine.sleep_mode.read_weights(jax.device_get)
    engine.runner.weights.prepare()  # So that not even the first update compiles.
    return engine.sleep_mode.read_weights()


def at_once(function: Callable[..., Any], *arguments: Any) -> Future:
    future: Future = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future
