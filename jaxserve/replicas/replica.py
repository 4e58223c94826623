"""One engine, with the whole of the server's app in front of it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from ray import serve
from starlette.types import Message

from jaxserve.config import EngineConfig
from jaxserve.engine.client import EngineClient
from jaxserve.engine.startup import start_engine
from jaxserve.replicas.forwarded_request import ForwardedRequest
from jaxserve.replicas.loopback import keep_to_loopback
from jaxserve.server.app import create_app
from jaxserve.server.middleware.optional import with_optional_middleware
from jaxserve.server.monitor import Monitor
from jaxserve.server.options import ServerOptions
from jaxserve.server.serve import open_core
from jaxserve.server.served_model import ServedModel

SetUp = Callable[[EngineConfig], None]
"""Makes the settings of a process that a command would."""


class Replica:
    def __init__(self, config: EngineConfig, options: ServerOptions, set_up: SetUp) -> None:
        keep_to_loopback()
        set_up(config)
        options = replace(options, replica=serve.get_replica_context().rank.rank)
        started = start_engine(config, favours_latency=True)
        core = open_core(options, started)
        self._client = EngineClient(started.inputs, core.connect)
        app = create_app(ServedModel(options, self._client))
        # The ingress keeps the access log.
        self._app = with_optional_middleware(app, replace(options, logs_access=False))
        self._monitor = Monitor(core.loop, options, started.limits.block_size)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._client.stopped.done():
            raise self._client.stopped.result()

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
