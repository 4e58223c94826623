"""One engine, with the whole of the server's app in front of it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from ray import serve
from starlette.types import Message

from jaxserve.config import EngineConfig
from jaxserve.engine.startup import start_engine
from jaxserve.replicas.forwarded_request import ForwardedRequest
from jaxserve.replicas.loopback import keep_to_loopback
from jaxserve.server.app import create_app
from jaxserve.server.options import ServerOptions
from jaxserve.server.serve import Upkeep, open_model

SetUp = Callable[[EngineConfig], None]
"""Makes the settings of a process that a command would."""


class Replica:
    def __init__(self, config: EngineConfig, options: ServerOptions, set_up: SetUp) -> None:
        keep_to_loopback()
        set_up(config)
        options = replace(options, replica=serve.get_replica_context().rank.rank)
        self._model = open_model(options, start_engine(config, favours_latency=True))
        self._app = create_app(self._model)
        self._upkeep = asyncio.create_task(Upkeep(self._model).run())

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._model.loop.stopped.done():
            raise self._model.loop.stopped.result()

    async def stream(self, forwarded: ForwardedRequest) -> AsyncIterator[list[Message]]:
        """The reply's ASGI messages. Those that are ready together go together."""
        inbox, outbox = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        inbox.put_nowait({"type": "http.request", "body": forwarded.body})
        replying = asyncio.create_task(self._app(forwarded.scope(), inbox.get, outbox.put))
        replying.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while not (replying.done() and outbox.empty()):
                ready = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                if messages := [message for message in ready if message]:
                    yield messages
            await replying
        finally:
            replying.cancel()

    async def read(self, forwarded: ForwardedRequest) -> bytes:
        batches = [batch async for batch in self.stream(forwarded)]
        return b"".join(message.get("body", b"") for batch in batches for message in batch)
