"""Carries updates from the step loop's thread to coroutines, with one wake-up a step."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from jaxserve.engine.job import Job, Update
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.output_builder import OutputBuilder
from jaxserve.requests.outputs import RequestOutput


@dataclass(eq=False)
class _Reader:
    builders: dict[Job, OutputBuilder]
    ready: dict[Job, None] = field(default_factory=dict)  # An ordered set.
    error: Exception | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    event_loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wake.set()

    def fail_soon(self, error: Exception) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # The event loop has closed, and nobody is left to tell.
            self.event_loop.call_soon_threadsafe(self.fail, error)


class AsyncStreams:
    """Works from any event loop, and from several at once."""

    def __init__(self, loop: EngineLoop, builder_for: Callable[[Job], OutputBuilder]) -> None:
        self._loop, self._builder_for = loop, builder_for
        self._readers: dict[Job, _Reader] = {}

    async def run(self, jobs: Sequence[Job]) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Yields (index of a job, its output). Closing or cancelling this aborts the jobs."""
        reader = _Reader({job: self._builder_for(job) for job in jobs})
        unfinished = {job: index for index, job in enumerate(jobs)}
        self._readers |= dict.fromkeys(jobs, reader)
        try:
            self._loop.submit(jobs, _Courier(reader.event_loop, self), reader.fail_soon)
            while unfinished:
                while not reader.ready:
                    if reader.error:
                        raise reader.error
                    reader.wake.clear()
                    await reader.wake.wait()
                del reader.ready[job := next(iter(reader.ready))]
                output = reader.builders[job].take()
                yield unfinished.pop(job) if output.finished else unfinished[job], output
        finally:
            for job in jobs:
                del self._readers[job]
            if unfinished:
                self._loop.abort(list(unfinished))

    def receive(self, news: list[Update] | Exception) -> None:
        if isinstance(news, Exception):
            for failed in list(self._readers.values()):
                if failed.event_loop is asyncio.get_running_loop():
                    failed.fail(news)
            return
        for update in news:
            if reader := self._readers.get(update.job):
                builder = reader.builders[update.job]
                builder.add(update)
                if builder.has_output:
                    reader.ready[update.job] = None
                    reader.wake.set()


@dataclass(frozen=True)
class _Courier:
    """Couriers to one event loop are equal, so the step loop hands them its updates together."""

    event_loop: asyncio.AbstractEventLoop
    streams: AsyncStreams

    def __call__(self, news: list[Update] | Exception) -> None:
        with suppress(RuntimeError):  # The event loop has closed, and nobody is left to tell.
            self.event_loop.call_soon_threadsafe(self.streams.receive, news)
