"""Sends a batch's lines through the server's own routes, within this process."""

import asyncio
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Message

from jaxserve.batches.input_file import BatchLine, read_batch
from jaxserve.batches.output_file import Results, open_results
from jaxserve.config import EngineConfig
from jaxserve.engine.client import EngineClient
from jaxserve.engine.core import EngineCore
from jaxserve.engine.startup import start_engine
from jaxserve.errors import InputFileError
from jaxserve.server.app import create_app
from jaxserve.server.options import ServerOptions
from jaxserve.server.serve import check_options, load_adapters
from jaxserve.server.served_model import ServedModel
from jaxserve.utils.progress import progress_bar

logger = logging.getLogger(__name__)


def run_batch(config: EngineConfig, options: ServerOptions, source: Path, output: Path) -> None:
    """Runs the lines that have not yet succeeded, and leaves one result for each, in order."""
    lines = read_batch(source, config.model)
    if output.exists() and output.samefile(source):
        raise InputFileError(f"{output} is the input file: name a new output file")
    check_options(options)
    with open_results(output, lines) as results:
        if num_done := len(results.succeeded):
            logger.info("%s has %d of the %d results already", output, num_done, len(lines))
        for line in lines:
            if line.problem:
                results.add(line, None, _error(line, "invalid_request", line.problem))
        if left := [ln for ln in lines if not ln.problem and ln.id not in results.succeeded]:
            _run_lines(config, options, left, results)
        results.put_in_order()
    num_failed = len(lines) - len(results.succeeded)
    level = logging.WARNING if num_failed else logging.INFO
    logger.log(level, "%s: %d succeeded, %d failed", output, len(results.succeeded), num_failed)


def _run_lines(
    config: EngineConfig, options: ServerOptions, lines: list[BatchLine], results: Results
) -> None:
    started = start_engine(config, favours_latency=False)
    load_adapters(options, started)
    if results.succeeded:  # Or a prompt that the file repeats would get the same samples again.
        started.engine.reseed(f"{config.seed or 0} {len(results.succeeded)}")
    # The number of senders bounds the queue, so no line is refused for a full one.
    options = replace(options, max_queued_sequences=sys.maxsize, max_queued_tokens=sys.maxsize)
    with ExitStack() as stack:
        core = EngineCore(started)
        stack.callback(core.close, timeout=5)
        model = ServedModel(options, EngineClient(started.inputs, core.connect))
        advance = stack.enter_context(progress_bar("Requests", len(lines)))
        asyncio.run(_send_all(model, iter(lines), results, advance))


async def _send_all(
    model: ServedModel, lines: Iterator[BatchLine], results: Results, advance: Callable[[int], None]
) -> None:
    app = create_app(model)

    async def send_in_turn() -> None:
        for line in lines:
            status, body = await _post(app, line)
            if status != 200 and model.client.stopped.done():  # It is no fault of the line's.
                raise model.client.stopped.result()
            response = {"status_code": status, "request_id": line.id, "body": body}
            if status == 200:
                results.add(line, response, None)
            else:
                fault = body["error"]
                results.add(line, response, _error(line, fault["type"], fault["message"]))
            advance(1)

    # As many wait as run, so that a row which comes free is filled at the next step.
    await asyncio.gather(*(send_in_turn() for _ in range(2 * model.limits.max_num_seqs)))


async def _post(app: ASGIApp, line: BatchLine) -> tuple[int, dict[str, Any]]:
    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "http_version": "1.1", "method": "POST", "query_string": b""}
    inbox, sent = asyncio.Queue[Message](), list[Message]()
    inbox.put_nowait({"type": "http.request", "body": line.body})

    async def send(message: Message) -> None:
        sent.append(message)

    try:
        await app(scope | {"path": line.url, "headers": headers}, inbox.get, send)
    except Exception:  # Starlette raises it again, after it has sent its 500.
        logger.exception("Line %d failed", line.number)
    return sent[0]["status"], json.loads(b"".join(part.get("body", b"") for part in sent))


def _error(line: BatchLine, code: str, problem: str) -> dict[str, str]:
    return {"code": code, "message": f"line {line.number}: {problem}"}
