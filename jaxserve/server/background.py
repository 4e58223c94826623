"""The OpenAI server on a thread of the caller's process, sharing an `LLM`'s engine."""

import asyncio
import threading
from typing import Literal, Self

from jaxserve.engine.llm import LLM
from jaxserve.errors import StartupError


class BackgroundServer:
    """It is serving once this returns. The arguments are `jaxserve serve`'s flags."""

    def __init__(
        self,
        llm: LLM,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        served_model_name: str | None = None,
        tool_call_parser: Literal["hermes", "llama3_json"] | None = None,
        reasoning_parser: Literal["deepseek_r1", "qwen3"] | None = None,
        shutdown_timeout: float = 10,
    ) -> None:
        from jaxserve.server import options, serve, served_model  # `jaxserve` imports no FastAPI.
        from jaxserve.server.port import Port

        for name, value, allowed in (
            ("tool_call_parser", tool_call_parser, ("hermes", "llama3_json")),
            ("reasoning_parser", reasoning_parser, ("deepseek_r1", "qwen3")),
        ):
            if value not in (None, *allowed):
                raise StartupError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        if llm._loop.observer:
            raise StartupError("this LLM has a server already")
        chosen = options.ServerOptions(
            api_keys=(api_key.strip(),) if api_key is not None else (),
            model_names=(served_model_name,) if served_model_name else (),
            tool_call_parser=tool_call_parser,
            parses_reasoning=reasoning_parser is not None,
            drain_timeout=shutdown_timeout,
        )
        place = Port(host, port)
        llm.warm_up()
        serve.index_vocabulary(llm._inputs)
        place.listen()
        self.url = place.url()
        """Add `/v1` for an OpenAI client."""
        self._llm = llm  # An `LLM` that nobody holds would close.
        self._server = serve.Server(served_model.ServedModel(chosen, llm._started, llm._loop))
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._server.serve([place.socket]),), daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Open requests get `shutdown_timeout` seconds, and then an error. The engine lives on."""
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
