"""One engine on several hosts: rank 0 schedules and serves, and the others follow it."""

import logging
import os
import signal
from concurrent.futures import Future
from dataclasses import replace
from typing import NoReturn

import jax

from jaxserve.config import EngineConfig
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.startup import describe_model, start_engine
from jaxserve.errors import EngineStoppedError
from jaxserve.runner.hosts import Hosts
from jaxserve.runner.relay import Relay, replay
from jaxserve.server.api_servers import ApiServers
from jaxserve.server.options import FAILING_SECONDS, ServerOptions
from jaxserve.server.port import Port
from jaxserve.server.serve import check_options, open_core, run_server

logger = logging.getLogger(__name__)

_STEP_TIMEOUT = 20  # It also bounds how long a dead host goes unnoticed.


def serve_on_hosts(config: EngineConfig, options: ServerOptions, hosts: Hosts) -> None:
    describe_model(config)  # What one host can refuse alone, it does before the others wait.
    # Hosts wait for each other in C++, where no handler would run. The server puts in its own.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    options = replace(options, step_timeout=options.step_timeout or _STEP_TIMEOUT)
    (_follow if hosts.rank else _lead)(config, options, hosts)


def _lead(config: EngineConfig, options: ServerOptions, hosts: Hosts) -> None:
    port = Port(options.host, options.port)
    check_options(options)
    Port(hosts.address, hosts.port).socket.close()  # gRPC would share a port that is taken.
    with ApiServers(options, port) as servers:
        _join(hosts, options)
        started = start_engine(config, favours_latency=True, hosts=hosts)
        started.engine.runner.executor.relay = relay = Relay(hosts)
        servers.prepare(started.inputs.info)
        core = open_core(options, started)
        stop_on_failure(core.loop, relay)
        try:
            run_server(core, servers, options)
        except EngineStoppedError as error:
            _abandon(f"{error}. Another host may have died")
    relay.close()


def stop_on_failure(loop: EngineLoop, relay: Relay) -> None:
    def stop(failure: Future[Exception]) -> None:
        cause = f"a command could not be sent to another host: {failure.result()}"
        loop.abandon(EngineStoppedError(f"the step loop stopped, since {cause}"))

    relay.failure.add_done_callback(stop)


def _follow(config: EngineConfig, options: ServerOptions, hosts: Hosts) -> None:
    _join(hosts, options)
    engine = start_engine(config, favours_latency=True, hosts=hosts).engine
    engine.runner.warm_up()
    logger.info("Rank %d is following rank 0", hosts.rank)
    try:
        replay(engine.runner.executor, hosts.rank)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        _abandon(f"rank {hosts.rank} lost the other hosts: {error}")
    engine.close()


def _join(hosts: Hosts, options: ServerOptions) -> None:
    """A dead host may leave a step hanging. Open requests hear of it before JAX ends us all."""
    hosts.join(patience=(options.step_timeout or _STEP_TIMEOUT) + FAILING_SECONDS + 2)


def _abandon(cause: str) -> NoReturn:
    """Python's own exit would wait for every host."""
    logger.error("Stopping, since %s", " ".join(cause.split()))
    os._exit(1)
