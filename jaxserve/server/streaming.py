"""A reply as server-sent events. This runs for every token, and shares the GIL with the engine."""

import asyncio
import logging
from contextlib import ExitStack, aclosing
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from jaxserve.errors import EngineStoppedError
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.disconnect import unless_client_leaves
from jaxserve.server.encoding import Json, to_json
from jaxserve.server.errors import GenerationError, error_body
from jaxserve.server.exchange import Exchange
from jaxserve.server.schemas import StreamOptions
from jaxserve.server.usage import Usage

logger = logging.getLogger(__name__)


class EventStream(Response):
    """Starlette's `StreamingResponse` may notice that a client has left only at its next send,
    which for a queued request is too late."""

    media_type = "text/event-stream"

    def __init__(self, exchange: Exchange, held: ExitStack) -> None:
        """`held` is released when the stream ends."""
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache"})
        self._exchange, self._held = exchange, held
        self._options = exchange.request.stream_options or StreamOptions()
        self._opening = f"data: {to_json(exchange.header)[:-1]},"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await unless_client_leaves(self._send_events(send), receive)

    async def _send_events(self, send: Send) -> None:
        try:
            last_events = await self._send_all_but_last(send)
        except Exception as error:
            if not isinstance(error, EngineStoppedError | GenerationError):
                logger.exception("A stream failed")
            last_events = f"data: {to_json(error_body(error))}\n\n"
        await send(
            {"type": "http.response.body", "body": f"{last_events}data: [DONE]\n\n".encode()}
        )

    async def _send_all_but_last(self, send: Send) -> str:
        """One write for each output. The last one is returned, to go out with the ending."""
        exchange, options = self._exchange, self._options
        usage = Usage(exchange.jobs)
        always_counts = options.include_usage and options.continuous_usage_stats
        num_unfinished = len(exchange.jobs)
        async with aclosing(exchange.run()) as outputs:
            async for job_index, output in outputs:
                usage.add(job_index, output)
                write = partial(self._events, job_index, output, usage if always_counts else None)
                events = await asyncio.to_thread(write) if exchange.is_large([output]) else write()
                num_unfinished -= output.finished
                if num_unfinished:
                    body = events.encode()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        if options.include_usage:
            events += self._event({"choices": [], "usage": usage.as_json()})
        return events

    def _events(self, job_index: int, output: RequestOutput, usage: Usage | None) -> str:
        ending: Json = {"weight_version": output.weight_version}
        if usage:
            ending["usage"] = usage.as_json()
        chunks = self._exchange.chunks(job_index, output)
        return "".join([self._event(chunk | ending) for chunk in chunks])

    def _event(self, chunk: Json) -> str:
        return f"{self._opening}{to_json(chunk)[1:]}\n\n"
