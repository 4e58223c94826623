"""The OpenAI server on a thread of the caller's process, sharing an `LLM`'s engine."""

import asyncio
import threading
from typing import Self
from weakref import WeakSet

from jaxserve.engine.client import EngineClient
from jaxserve.engine.llm import LLM
from jaxserve.errors import StartupError
from jaxserve.server.http_server import HttpServer
from jaxserve.server.monitor import Monitor
from jaxserve.server.options import ServerOptions
from jaxserve.server.port import Port
from jaxserve.server.served_model import ServedModel

_SERVED: WeakSet[LLM] = WeakSet()


class BackgroundServer:
    """Lets agents reach a trainer's `LLM` over HTTP. It is serving once this returns.

    Args:
        llm: whose engine it shares. The other arguments are `jaxserve serve`'s flags, but a
            reply stays raw text unless a parser is named, since a trainer wants all of it.
    """

    def __init__(
        self,
        llm: LLM,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        served_model_name: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        shutdown_timeout: float = 10,
    ) -> None:
        if llm in _SERVED:
            raise StartupError("this LLM has a server already")
        options = ServerOptions(
            api_keys=(api_key.strip(),) if api_key is not None else (),
            model_names=(served_model_name,) if served_model_name else (),
            tool_call_parser=tool_call_parser or "none",
            reasoning_parser=reasoning_parser or "none",
            drain_timeout=shutdown_timeout,
        )
        place, core, inputs = Port(host, port), llm._core, llm._inputs
        llm.warm_up()
        inputs.index_vocabulary()
        place.listen()
        self.url = place.url()
        """Add `/v1` for an OpenAI client."""
        self._llm = llm  # An `LLM` that nobody holds would close.
        _SERVED.add(llm)
        self._server = HttpServer(ServedModel(options, EngineClient(inputs, core.connect)))
        self._monitor = Monitor(core.loop, options, inputs.info.limits.block_size)
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._server.serve([place.socket]),), daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Open requests get `shutdown_timeout` seconds, and then an error. The engine lives on."""
        self._server.should_exit = True
        self._thread.join()
        self._monitor.close()
        _SERVED.discard(self._llm)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
