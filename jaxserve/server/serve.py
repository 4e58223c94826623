"""The server's life: start, warm up, serve, drain."""

import asyncio
import gc
import logging
import signal
import socket
from contextlib import closing
from pathlib import Path

import uvicorn

from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine
from jaxserve.profiling import make_profile_folder
from jaxserve.server.app import create_app
from jaxserve.server.port import Port
from jaxserve.server.served_model import ServedModel

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 10
# Longer than clients keep an idle connection, so that none is closed as a request is sent on it.
_KEEP_ALIVE_SECONDS = 75


def serve(config: EngineConfig, host: str, port_number: int, profile_dir: Path | None) -> None:
    """Returns after SIGINT or SIGTERM. It handles those, so it needs the main thread."""
    port = Port(host, port_number)
    if profile_dir:
        make_profile_folder(profile_dir)
    started = start_engine(config, favours_latency=True)
    started.engine.runner.warm_up()
    model = ServedModel(config.model, started)
    with closing(model.loop):
        server = Server(model, profile_dir)
        # uvicorn raises a signal again once it has shut down, for whatever handler came before.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        # Start-up leaves so many objects that a full collection would stall every stream.
        gc.collect()
        gc.freeze()
        port.listen()
        logger.info("Serving %s on %s", model.name, port.url)
        server.run([port.socket])


class Server(uvicorn.Server):
    """At shutdown, a request that takes too long gets an error body, not a broken connection."""

    def __init__(self, model: ServedModel, profile_dir: Path | None = None) -> None:
        config = uvicorn.Config(
            create_app(model, profile_dir),
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS + 2,
        )
        super().__init__(config)
        self._engine_loop = model.loop

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping. Open requests have %s s, or until another Ctrl-C", DRAIN_SECONDS)
        draining = asyncio.create_task(super().shutdown(sockets))
        for _ in range(DRAIN_SECONDS * 10):
            if draining.done() or self.force_exit:
                break
            await asyncio.sleep(0.1)
        self._engine_loop.close()
        await draining
        if requests := self.server_state.tasks:
            await asyncio.wait(requests, timeout=1)
