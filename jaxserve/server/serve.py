"""The server's life: start, warm up, serve, drain."""

import asyncio
import gc
import itertools
import logging
import os
import signal
import socket
import ssl
from contextlib import suppress

import uvicorn

from jaxserve.config import EngineConfig
from jaxserve.engine.inputs import InputProcessor
from jaxserve.engine.startup import Started, start_engine
from jaxserve.errors import EngineStoppedError, StartupError
from jaxserve.server.app import create_app
from jaxserve.server.connections import Sockets
from jaxserve.server.options import ServerOptions
from jaxserve.server.port import Port
from jaxserve.server.served_model import ServedModel
from jaxserve.server.stats_log import StatsLog
from jaxserve.server.trace_recorder import check_trace_file
from jaxserve.server.watchdog import Watchdog
from jaxserve.utils.profiling import make_profile_folder

logger = logging.getLogger(__name__)

FAILING_SECONDS = 3
"""How long a server whose step loop has stopped says so on /health, before it exits."""
_STATS_SECONDS = 5
_TICKS_PER_SECOND = 10  # uvicorn's.
# Longer than clients keep an idle connection, so that none is closed as a request is sent on it.
KEEP_ALIVE_SECONDS = 75


def serve(config: EngineConfig, options: ServerOptions) -> None:
    """Returns after SIGINT or SIGTERM. It handles those, so it needs the main thread."""
    port = Port(options.host, options.port)
    check_options(options)
    run_server(open_model(options, start_engine(config, favours_latency=True)), port)


def check_options(options: ServerOptions) -> None:
    _check_certificate(options)
    if options.trace_file:
        check_trace_file(options.trace_file)
    if options.profile_dir:
        make_profile_folder(options.profile_dir)


def open_model(options: ServerOptions, started: Started) -> ServedModel:
    for _, path in options.lora_modules:  # A bad one is refused before the long wait.
        started.inputs.adapters.read(path)
    seed = started.config.seed  # Replicas differ even with one.
    started.engine.reseed(
        f"{seed} {options.replica}" if seed is not None and options.replica else seed
    )
    started.engine.runner.warm_up()
    index_vocabulary(started.inputs)
    # Start-up leaves so many objects that a full collection would stall every stream.
    gc.collect()
    gc.freeze()
    return ServedModel(options, started)


def run_server(model: ServedModel, port: Port) -> None:
    server, options = Server(model), model.options
    # uvicorn raises a signal again once it has shut down, for whatever handler came before.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    port.listen()
    logger.info(
        "Serving %s on %s", model.name, port.url("https" if options.ssl_certfile else "http")
    )
    server.run([port.socket])
    if model.loop.is_alive:  # Stuck in a step, which Python's own exit could wait for.
        os._exit(1)
    if server.failure:
        raise server.failure


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_keyfile and not options.ssl_certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    if options.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        except OSError as error:
            raise StartupError(f"can't load --ssl-certfile and --ssl-keyfile: {error}") from error


def index_vocabulary(inputs: InputProcessor) -> None:
    """This holds the interpreter's lock, so the first grammar would stall every stream."""
    with suppress(ValueError):  # A request that needs what is missing is told so.
        inputs.rule_maker.compiler.vocabulary()
        inputs.require_tokenizer("prompt").longest_token  # noqa: B018  It is cached.


class Upkeep:
    """The watchdog and the periodic line."""

    def __init__(self, model: ServedModel) -> None:
        self._watchdog = Watchdog(model.loop, model.options.step_timeout)
        self._stats_log = StatsLog(model.metrics) if model.options.logs_stats else None

    def tick(self, counter: int) -> None:
        self._watchdog.tick(1 / _TICKS_PER_SECOND)
        if self._stats_log and counter % (_STATS_SECONDS * _TICKS_PER_SECOND) == 0:
            self._stats_log.write()

    async def run(self) -> None:
        """For where uvicorn isn't there to tick."""
        for counter in itertools.count():
            self.tick(counter)
            await asyncio.sleep(1 / _TICKS_PER_SECOND)


class Server(uvicorn.Server):
    """A request that can't be finished gets an error body, not a broken connection."""

    def __init__(self, model: ServedModel) -> None:
        options = self._options = model.options
        config = uvicorn.Config(
            create_app(model),
            lifespan="off",
            http=Sockets().connection,  # type: ignore[arg-type]
            ws="none",
            log_config=None,
            access_log=False,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=round(options.drain_timeout) + 7,
        )
        super().__init__(config)
        self.failure: EngineStoppedError | None = None
        self._model, self._engine_loop = model, model.loop
        self._upkeep = Upkeep(model)
        self._ticks_failed = 0

    async def on_tick(self, counter: int) -> bool:
        self._upkeep.tick(counter)
        self._ticks_failed += self._engine_loop.stopped.done()
        has_said_so = self._ticks_failed > FAILING_SECONDS * _TICKS_PER_SECOND
        return await super().on_tick(counter) or has_said_so

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop, seconds = self._engine_loop, self._options.drain_timeout
        if not loop.stopped.done():
            logger.info("Stopping. Open requests have %g s, or until another Ctrl-C", seconds)
        draining = asyncio.create_task(super().shutdown(sockets))
        for _ in range(round(seconds * _TICKS_PER_SECOND)):
            if draining.done() or self.force_exit:
                break
            await asyncio.sleep(1 / _TICKS_PER_SECOND)
        self.failure = loop.stopped.result() if loop.stopped.done() else None
        await self._model.close()
        await draining
        if requests := self.server_state.tasks:
            await asyncio.wait(requests, timeout=1)
