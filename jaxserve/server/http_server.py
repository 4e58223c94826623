"""One API server: uvicorn, with the application in it."""

import asyncio
import socket

import uvicorn

from jaxserve.errors import EngineStoppedError
from jaxserve.server.api_servers import STOP_NOW
from jaxserve.server.app import create_app
from jaxserve.server.connections import Sockets
from jaxserve.server.middleware.optional import with_optional_middleware
from jaxserve.server.options import FAILING_SECONDS, KEEP_ALIVE_SECONDS
from jaxserve.server.served_model import ServedModel

_TICKS_PER_SECOND = 10  # uvicorn's.


class HttpServer(uvicorn.Server):
    """A request that can't be finished gets an error body, not a broken connection."""

    def __init__(self, model: ServedModel) -> None:
        options = model.options
        config = uvicorn.Config(
            with_optional_middleware(create_app(model), options),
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
        self._client, self._drain_seconds = model.client, options.drain_timeout
        self._ticks_failed = 0

    def handle_exit(self, sig: int, frame: object) -> None:
        self.should_exit = True
        if sig == STOP_NOW:
            self.force_exit = True

    async def on_tick(self, counter: int) -> bool:
        self._ticks_failed += self._client.stopped.done()
        has_said_so = self._ticks_failed > FAILING_SECONDS * _TICKS_PER_SECOND
        return await super().on_tick(counter) or has_said_so

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        for _ in range(round(self._drain_seconds * _TICKS_PER_SECOND)):
            if draining.done() or self.force_exit:
                break
            await asyncio.sleep(1 / _TICKS_PER_SECOND)
        self._client.close(EngineStoppedError("the server is closed"))
        await draining
        if requests := self.server_state.tasks:
            await asyncio.wait(requests, timeout=1)
