"""Takes a request for text from its body to its response."""

import asyncio
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from functools import partial
from typing import TypeVar

from fastapi import Request, Response

from jaxserve.errors import RequestError
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.disconnect import unless_client_leaves
from jaxserve.server.encoding import json_response
from jaxserve.server.exchange import Exchange
from jaxserve.server.schemas import MAX_ID_LENGTH, GenerationRequest
from jaxserve.server.served_model import ServedModel
from jaxserve.server.streaming import EventStream
from jaxserve.server.usage import Usage

R = TypeVar("R", bound=GenerationRequest)

# Below this, handing work to a thread delays a request by more than the work delays others.
_LARGE_BODY_BYTES = 2048
_CLIENT_CLOSED_REQUEST = 499
# A grammar can take seconds to compile, and requests without one must not queue behind it.
_GRAMMAR_THREADS = ThreadPoolExecutor(thread_name_prefix="jaxserve-grammar")


async def generate(
    make_exchange: Callable[[ServedModel, R, str], Exchange],
    model: ServedModel,
    request: R,
    http: Request,
) -> Response:
    request_id = http.headers.get("X-Request-Id") or request.request_id or uuid.uuid4().hex
    if len(request_id) > MAX_ID_LENGTH:
        raise RequestError("X-Request-Id", f"has over {MAX_ID_LENGTH} characters")
    make = partial(make_exchange, model, request, request_id)
    body_bytes = len(await http.body())
    # Until its tokens are known, a large body counts for about as many as a text of its size.
    with model.capacity.hold(1, body_bytes // 4 if body_bytes > _LARGE_BODY_BYTES else 0):
        if body_bytes > _LARGE_BODY_BYTES or request.may_need_a_grammar:
            threads = _GRAMMAR_THREADS if request.may_need_a_grammar else None
            making = asyncio.get_running_loop().run_in_executor(threads, make)
            exchange = await unless_client_leaves(making, http.receive)
        else:
            exchange = make()
    if exchange is None:
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    if model.loop.stopped.done():
        raise model.loop.stopped.result().with_traceback(None)
    with ExitStack() as held:
        held.enter_context(model.capacity.hold(*exchange.size))
        if request.stream:
            return EventStream(exchange, held.pop_all())
        response = await unless_client_leaves(_whole_reply(exchange), http.receive)
    return response or Response(status_code=_CLIENT_CLOSED_REQUEST)


async def _whole_reply(exchange: Exchange) -> Response:
    async with aclosing(exchange.run()) as finished:
        by_job = {job_index: output async for job_index, output in finished}
    outputs = [by_job[job_index] for job_index in range(len(by_job))]
    if exchange.is_large(outputs):
        return await asyncio.to_thread(_write, exchange, outputs)
    return _write(exchange, outputs)


def _write(exchange: Exchange, outputs: list[RequestOutput]) -> Response:
    usage = Usage(exchange.jobs)
    for job_index, output in enumerate(outputs):
        usage.add(job_index, output)
    ending = {"usage": usage.as_json(), "weight_version": max(o.weight_version for o in outputs)}
    return json_response(exchange.header | exchange.whole(outputs) | ending)
