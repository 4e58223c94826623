"""jaxserve serve"""

from pathlib import Path
from typing import Annotated

import typer

from jaxserve.cli.engine_flags import with_engine_flags
from jaxserve.config import EngineConfig


@with_engine_flags
def serve(
    config: EngineConfig,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    profile_dir: Annotated[
        Path | None,
        typer.Option(help="Enables /start_profile and /stop_profile, which write here."),
    ] = None,
    enable_prompt_tokens_details: Annotated[
        bool, typer.Option("--enable-prompt-tokens-details", help="No effect: always on.")
    ] = False,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from jaxserve.server.serve import serve  # The other commands work without FastAPI.

    serve(config, host, port, profile_dir)
