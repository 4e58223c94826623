"""The one way to an engine's core, for `LLM`, `AsyncLLM` and the server."""

import asyncio
import queue
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from jaxserve.engine import messages
from jaxserve.engine.inputs import InputProcessor
from jaxserve.engine.messages import Call, EngineRequest, FromCore, ToCore, Update
from jaxserve.engine.outputs import OutputBuilder
from jaxserve.errors import EngineStoppedError
from jaxserve.requests.outputs import RequestOutput

T = TypeVar("T")

Connect = Callable[[Callable[[FromCore], None]], Callable[[ToCore], None]]
"""Takes what receives the core's messages, and gives what sends to it: `EngineCore.connect`."""


class _Listener(NamedTuple):
    """Its functions are called on another thread."""

    group: object
    """Those of one group get a step's updates in one call, to the `take` of any of them."""
    take: Callable[[list[Update]], None]
    fail: Callable[[Exception], None]


class EngineClient:
    """Sends requests and calls to a core, in this process or another. Any thread may use it.

    Args:
        inputs: turns prompts into requests that this engine can run.
        connect: how to reach the core.
    """

    def __init__(self, inputs: InputProcessor, connect: Connect) -> None:
        self.inputs = inputs
        self.stopped: Future[EngineStoppedError] = Future()
        """Resolves, once no request can run any more, to the error that says why."""
        self._listeners: dict[int, _Listener] = {}  # This and the next two go by key.
        self._readers: dict[int, _Reader] = {}
        self._calls: dict[int, Future] = {}
        self._is_closed, self._stopping = False, threading.Lock()
        self._send = connect(self._receive)

    def run(self, requests: list[EngineRequest]) -> Generator[list[Update], None, None]:
        """Yields each step's updates, until the requests end. Closing it aborts them."""
        inbox: queue.SimpleQueue[list[Update] | Exception] = queue.SimpleQueue()
        num_unfinished = sum(request.params.n for request in requests)
        try:
            self._submit(requests, _Listener(inbox, inbox.put, inbox.put))
            while num_unfinished:
                updates = inbox.get()
                if isinstance(updates, Exception):
                    raise updates
                num_unfinished -= sum(update.finish_reason is not None for update in updates)
                yield updates
        finally:
            self._release(requests, aborts=num_unfinished > 0)

    async def stream(
        self, builders: Sequence[OutputBuilder]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Runs the builders' requests. Closing or cancelling it aborts them.

        Yields:
            A builder's index, and its output. The steps that a slow reader missed come as one.
        """
        requests = [builder.request for builder in builders]
        reader = _Reader({builder.request.key: builder for builder in builders})
        unfinished = {request.key: index for index, request in enumerate(requests)}
        self._readers |= dict.fromkeys(unfinished, reader)
        event_loop = asyncio.get_running_loop()
        listener = _Listener(
            event_loop,
            _LoopCallback(event_loop, self._distribute),
            _LoopCallback(event_loop, reader.fail),
        )
        try:
            self._submit(requests, listener)
            while unfinished:
                while not reader.ready:
                    if reader.error:
                        raise reader.error
                    reader.waiter = event_loop.create_future()
                    await reader.waiter
                key = next(iter(reader.ready))
                output = reader.ready.pop(key).take()
                yield unfinished.pop(key) if output.finished else unfinished[key], output
        finally:
            for request in requests:
                del self._readers[request.key]
            self._release(requests, aborts=bool(unfinished))

    def abort(self, requests: list[EngineRequest]) -> None:
        """Those that are open finish with the reason "abort"."""
        self._send(messages.AbortRequests([request.key for request in requests]))

    def call(self, call: Call[T]) -> T:
        """Waits for the core's answer. After Ctrl-C, a call that has not begun never does."""
        answer = self._start(call)
        try:
            return answer.result()
        finally:
            self._end(call, answer)

    async def call_async(self, call: Call[T]) -> T:
        answer = self._start(call)
        try:
            return await asyncio.shield(asyncio.wrap_future(answer))
        finally:
            self._end(call, answer)

    def tell(self, call: Call) -> None:
        """Makes a call whose answer nobody waits for."""
        self._send(call)

    def close(self, error: EngineStoppedError) -> None:
        """Open and later requests and calls fail with the error. The core lives on."""
        self._is_closed = True
        self._stop(error)
        for answer in self._calls.copy().values():
            _settle(answer.set_exception, error)

    def _submit(self, requests: list[EngineRequest], listener: _Listener) -> None:
        self._listeners |= {request.key: listener for request in requests}
        if self.stopped.done():
            raise self.stopped.result().with_traceback(None)
        self._send(messages.AddRequests(requests))

    def _release(self, requests: list[EngineRequest], aborts: bool) -> None:
        for request in requests:
            self._listeners.pop(request.key, None)
        if aborts:
            self.abort(requests)

    def _start(self, call: Call[T]) -> Future[T]:
        answer: Future[T] = Future()
        self._calls[call.key] = answer
        if self._is_closed:
            _settle(answer.set_exception, self.stopped.result())
        else:
            self._send(call)
        return answer

    def _end(self, call: Call, answer: Future) -> None:
        del self._calls[call.key]
        if answer.cancel():
            self._send(messages.CancelCall(call.key))

    def _receive(self, message: FromCore) -> None:
        match message:
            case messages.Outputs(updates):
                self._hand_out(updates)
            case messages.Reply(key, value):
                if answer := self._calls.get(key):
                    _settle(answer.set_result, value)
            case messages.Failure(keys, error):
                if answer := self._calls.get(keys[0]):
                    _settle(answer.set_exception, error)
                elif listener := self._listeners.get(keys[0]):
                    listener.fail(error)
            case messages.Stopped(error):
                self._stop(error)

    def _hand_out(self, updates: list[Update]) -> None:
        by_group, takers = defaultdict(list), {}
        for update in updates:
            if listener := self._listeners.get(update.key):
                by_group[listener.group].append(update)
                takers[listener.group] = listener.take
        for group, its_updates in by_group.items():
            takers[group](its_updates)

    def _stop(self, error: EngineStoppedError) -> None:
        with self._stopping:
            if self.stopped.done():
                return
            self.stopped.set_result(error)
        for listener in set(self._listeners.copy().values()):
            listener.fail(error)

    def _distribute(self, updates: list[Update]) -> None:
        """On an event loop, once a step."""
        for update in updates:
            if reader := self._readers.get(update.key):
                builder = reader.builders[update.key]
                builder.add(update)
                if builder.has_output:
                    reader.ready[update.key] = builder
                    reader.wake()


@dataclass(eq=False, slots=True)
class _Reader:
    """The coroutine of one `stream`."""

    builders: dict[int, OutputBuilder]
    ready: dict[int, OutputBuilder] = field(default_factory=dict)
    error: Exception | None = None
    waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wake()


@dataclass(frozen=True, eq=False, slots=True)
class _LoopCallback:
    """A function that any thread may call, and that runs on an event loop."""

    event_loop: asyncio.AbstractEventLoop
    function: Callable

    def __call__(self, argument: object) -> None:
        with suppress(RuntimeError):  # The event loop has closed, and nobody is left to tell.
            self.event_loop.call_soon_threadsafe(self.function, argument)


def _settle(setter: Callable[[T], None], outcome: T) -> None:
    with suppress(InvalidStateError):  # Its caller has given up, or it has failed already.
        setter(outcome)
