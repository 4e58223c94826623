"""jaxserve run-batch"""

from pathlib import Path
from typing import Annotated

from jaxserve.cli.serve import ConfigFile, with_engine_settings
from jaxserve.config import EngineConfig
from jaxserve.server.options import ModelOptions, ServerOptions
from jaxserve.utils.checks import require_local
from jaxserve.utils.flags import Flag


def run_batch(
    engine: EngineConfig,
    options: ModelOptions,
    input_file: Annotated[Path, Flag("Requests, as JSON Lines.", "FILE", short="-i")],
    output_file: Annotated[Path, Flag("Results. A stopped run resumes.", "FILE", short="-o")],
    config: ConfigFile = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    from jaxserve.batches.run import run_batch

    require_local(input_file)
    server_options = with_engine_settings(ServerOptions(**vars(options)), engine)
    run_batch(engine, server_options, input_file.expanduser(), output_file.expanduser())
