"""The life of `jaxserve serve`. This process holds the core, and its children speak HTTP."""

import gc
import logging
import math
import os
import signal
import ssl
import time

from jaxserve.config import EngineConfig
from jaxserve.engine.core import EngineCore
from jaxserve.engine.pooling.core import PoolingCore
from jaxserve.engine.startup import Started, describe_pooling, model_files, start_engine
from jaxserve.errors import EngineStoppedError, StartupError
from jaxserve.server.api_servers import STOP_NOW, ApiServers
from jaxserve.server.monitor import Monitor
from jaxserve.server.options import FAILING_SECONDS, ServerOptions
from jaxserve.server.port import Port
from jaxserve.server.spans import open_exporter
from jaxserve.server.trace_recorder import check_trace_file
from jaxserve.utils.profiling import make_profile_folder

logger = logging.getLogger(__name__)

_EXITING_SECONDS = 10  # What an API server gets beyond the time that its requests have.


def serve(config: EngineConfig, options: ServerOptions) -> None:
    """Returns after SIGINT or SIGTERM. It handles those, so it needs the main thread."""
    port = Port(options.host, options.port)
    check_options(options)
    with ApiServers(options, port) as servers:
        files = model_files(config)
        if pooling := describe_pooling(config, files):
            core = PoolingCore(config, pooling)
            servers.prepare(core.inputs.info)
            core.runner.executor.warm_up()
            gc.freeze()
            return run_server(core, servers, options)
        started = start_engine(config, favours_latency=True, files=files)
        servers.prepare(started.inputs.info)
        run_server(open_core(options, started), servers, options)


def check_options(options: ServerOptions) -> None:
    _check_certificate(options)
    if options.otlp_traces_endpoint:
        open_exporter(options.otlp_traces_endpoint).shutdown()
    if options.trace_file:
        check_trace_file(options.trace_file)
    if options.profile_dir:
        make_profile_folder(options.profile_dir)


def load_adapters(options: ServerOptions, started: Started) -> None:
    for name, path in options.lora_modules:
        options.check_adapter_name(name, started.inputs.info.config.model)
        started.adapters.load(name, path)


def open_core(options: ServerOptions, started: Started) -> EngineCore:
    """Gets an engine ready, so that nothing of its start is left to stall a stream."""
    load_adapters(options, started)  # A bad one is refused before the long wait.
    seed = started.inputs.info.config.seed  # Replicas differ even with one.
    started.engine.reseed(
        f"{seed} {options.replica}" if seed is not None and options.replica else seed
    )
    started.engine.runner.warm_up()
    if options.has_dev_routes:  # So that loading a checkpoint compiles nothing.
        started.engine.runner.weights.prepare()
    started.inputs.index_vocabulary()
    # Start-up leaves so many objects that a full collection would stall every stream.
    gc.collect()
    gc.freeze()
    return EngineCore(started)


def run_server(core: EngineCore, servers: ApiServers, options: ServerOptions) -> None:
    """Serves until every API server has ended. Raises what stopped the step loop, if it stopped."""
    loop, info = core.loop, core.inputs.info
    is_stopping, deadline = False, math.inf

    def allow(seconds: float) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + seconds + _EXITING_SECONDS)

    def stop(number: int, frame: object) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping, seconds = True, options.drain_timeout
            logger.info("Stopping. Open requests have %g s, or until another Ctrl-C", seconds)
            servers.signal(signal.SIGTERM)
            allow(seconds)
        elif number == signal.SIGINT:
            servers.signal(STOP_NOW)
            allow(0)

    monitor = Monitor(loop, options, info.limits.block_size)
    url = servers.open(core)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    logger.info("Serving %s on %s", options.names(info.config.model)[0], url)
    while len(statuses := servers.exit_statuses()) < options.api_server_count:
        if time.monotonic() > deadline:
            logger.warning("Killing an API server that has not ended")
            servers.signal(signal.SIGKILL)
            deadline = math.inf
        elif loop.stopped.done():
            allow(FAILING_SECONDS)
        elif statuses and not is_stopping:
            # One that was sent SIGTERM ends well, as when a supervisor signals every process.
            if statuses[0] == 0:
                stop(signal.SIGTERM, None)
            else:
                loop.abandon(_lost_api_server(statuses[0]))
        time.sleep(0.05)
    if not is_stopping and any(statuses):
        loop.abandon(_lost_api_server(max(statuses, key=abs)))
    failure = loop.stopped.result() if loop.stopped.done() else None
    core.close(timeout=5)
    monitor.close()
    if loop.is_alive:  # Stuck in a step, which Python's own exit could wait for.
        os._exit(1)
    if failure:
        raise failure


def _lost_api_server(status: int) -> EngineStoppedError:
    cause = f"signal {-status}" if status < 0 else f"status {status}"
    return EngineStoppedError(f"an API server's process ended with {cause}")


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_keyfile and not options.ssl_certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile")
    if options.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        except OSError as error:
            raise StartupError(f"can't load --ssl-certfile and --ssl-keyfile: {error}") from error
