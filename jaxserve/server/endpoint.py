"""Takes a request for text from its body to its response, whatever its wire format."""

import asyncio
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from functools import partial
from typing import TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from jaxserve.engine.messages import EngineRequest
from jaxserve.errors import EngineStoppedError, RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.encoding import Json, json_response
from jaxserve.server.errors import GenerationError
from jaxserve.server.served_model import ServedModel
from jaxserve.text.constraint import GRAMMAR_FAILED

T = TypeVar("T")

logger = logging.getLogger(__name__)

MAX_ID_LENGTH = 1024
KEEP_ALIVE_SECONDS = 5.0
"""A stream that wrote nothing in one such period gets a comment, so no silence lasts two."""

# Below this, handing work to a thread delays a request by more than the work delays others.
_LARGE_BODY_BYTES = 2048
_CLIENT_CLOSED_REQUEST = 499
# A grammar can take seconds to compile, and requests without one must not queue behind it.
_GRAMMAR_THREADS = ThreadPoolExecutor(thread_name_prefix="jaxserve-grammar")
IMAGE_THREADS = ThreadPoolExecutor(8, thread_name_prefix="jaxserve-image")
"""Their number bounds the memory that decoded images take."""


class Endpoint(ABC):
    """One HTTP request in one wire format: what it asks of the engine, and how its reply reads.

    Making one checks the whole request, so that a bad one fails before any reply starts.
    """

    requests: list[EngineRequest]
    """They share their `SamplingParams`, whose `output_kind` suits `is_streamed`."""
    is_streamed: bool

    @abstractmethod
    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """The reply, from each request's final output."""

    @abstractmethod
    def events(self, index: int, output: RequestOutput) -> str:
        """The server-sent events for what the request at that index has added, if any."""

    @abstractmethod
    def last_events(self, error: Exception | None) -> str:
        """Those that end the stream, well or badly."""

    @abstractmethod
    def is_large(self, outputs: Sequence[RequestOutput]) -> bool:
        """Whether writing these would keep the event loop from other streams."""


def request_id_of(http: Request, in_body: str | None) -> str:
    request_id = http.headers.get("X-Request-Id") or in_body or uuid.uuid4().hex
    if len(request_id) > MAX_ID_LENGTH:
        raise RequestError("X-Request-Id", f"has over {MAX_ID_LENGTH} characters")
    return request_id


async def respond(
    model: ServedModel,
    http: Request,
    name: str | None,
    make_endpoint: Callable[[LoRARequest | None], Endpoint],
    may_compile: bool,
    has_images: bool = False,
) -> Response:
    """Makes an endpoint, runs its requests if there is room, and writes its reply.

    Args:
        model: what serves it.
        http: its body has been read.
        name: of the model or the adapter that the body asks for.
        make_endpoint: takes that adapter. It is called on a thread if it may be slow.
        may_compile: whether that may compile a grammar.
        has_images: whether it fetches or decodes any.
    """
    threads = IMAGE_THREADS if has_images else _GRAMMAR_THREADS if may_compile else None
    with ExitStack() as held:
        lora = await model.hold_adapter(name, held)
        endpoint = await _make(model, http, partial(make_endpoint, lora), threads)
        if endpoint is None:
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        if model.client.stopped.done():
            raise model.client.stopped.result().with_traceback(None)
        held.enter_context(model.capacity.hold(*_size(endpoint.requests)))
        if endpoint.is_streamed:
            return EventStream(model, endpoint, held.pop_all())
        response = await unless_client_leaves(_whole_reply(model, endpoint), http.receive)
    return response or Response(status_code=_CLIENT_CLOSED_REQUEST)


async def _make(
    model: ServedModel,
    http: Request,
    make_endpoint: Callable[[], Endpoint],
    threads: Executor | None,
) -> Endpoint | None:
    body_bytes = len(await http.body())
    is_large = body_bytes > _LARGE_BODY_BYTES
    # Until its tokens are known, a large body counts for about as many as a text of its size.
    with model.capacity.hold(1, body_bytes // 4 if is_large else 0):
        if not (is_large or threads):
            return make_endpoint()
        making = asyncio.get_running_loop().run_in_executor(threads, make_endpoint)
        return await unless_client_leaves(making, http.receive)


class EventStream(Response):
    """Starlette's `StreamingResponse` may notice that a client has left only at its next send,
    which for a queued request is too late."""

    media_type = "text/event-stream"

    def __init__(self, model: ServedModel, endpoint: Endpoint, held: ExitStack) -> None:
        """`held` is released when the stream ends."""
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache"})
        self._model, self._endpoint, self._held = model, endpoint, held
        self._has_written = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await unless_client_leaves(self._send_events(send), receive)

    async def _send_events(self, send: Send) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            ending = await self._send_all_but_last(send) + self._endpoint.last_events(None)
        except Exception as error:
            if not isinstance(error, EngineStoppedError | GenerationError | RequestError):
                logger.exception("A stream failed")
            ending = self._endpoint.last_events(error)
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": ending.encode()})

    async def _keep_alive(self, send: Send) -> None:
        """Proxies cut a silent stream, as one is in the queue or in a long prefill."""
        comment = b": keep-alive\n\n"
        while True:
            self._has_written = False
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if not self._has_written:
                await send({"type": "http.response.body", "body": comment, "more_body": True})

    async def _send_all_but_last(self, send: Send) -> str:
        """One write for each output. The last one is returned, to go out with the ending."""
        endpoint, num_unfinished = self._endpoint, len(self._endpoint.requests)
        async with aclosing(self._model.stream(endpoint.requests)) as outputs:
            async for index, output in outputs:
                _raise_if_failed(output)
                if endpoint.is_large((output,)):
                    events = await asyncio.to_thread(endpoint.events, index, output)
                else:
                    events = endpoint.events(index, output)
                num_unfinished -= output.finished
                if num_unfinished and events:
                    self._has_written = True
                    body = events.encode()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        return events


async def unless_client_leaves(work: Awaitable[T], receive: Receive) -> T | None:
    """The work's result. If the client leaves first, the work is cancelled and this is None."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(_client_left(receive))
    try:
        done, _ = await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    return working.result() if working in done else None


async def _client_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _whole_reply(model: ServedModel, endpoint: Endpoint) -> Response:
    by_index = {}
    async with aclosing(model.stream(endpoint.requests)) as finished:
        async for index, output in finished:
            _raise_if_failed(output)
            by_index[index] = output
    outputs = [by_index[index] for index in range(len(by_index))]
    if endpoint.is_large(outputs):
        return await asyncio.to_thread(lambda: json_response(endpoint.whole(outputs)))
    return json_response(endpoint.whole(outputs))


def _size(requests: list[EngineRequest]) -> tuple[int, int]:
    """Their completions, and the prompt tokens of those. Ids in the options count as tokens too."""
    params, lists = requests[0].params, requests[0].token_lists
    listed = len(lists.allowed) + len(lists.biased) + len(params.stop_token_ids or ())
    prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
    return params.n * len(requests), params.n * prompt_tokens + listed


def _raise_if_failed(output: RequestOutput) -> None:
    """One completion's failure ends them all."""
    for completion in output.outputs:
        if completion.finish_reason == "error":
            reason = str(completion.stop_reason)
            if reason.startswith(GRAMMAR_FAILED):
                raise RequestError("structured_outputs", f"is too complex to follow: {reason}")
            raise GenerationError(reason)
