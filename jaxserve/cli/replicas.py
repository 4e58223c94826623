"""`jaxserve serve --data-parallel-size`"""

import logging
from dataclasses import replace
from importlib.util import find_spec

from jaxserve.cli.process import exit_on_signals, set_up_replica
from jaxserve.cli.scale_flags import ScaleFlags
from jaxserve.config import EngineConfig
from jaxserve.engine.startup import pinned
from jaxserve.errors import StartupError
from jaxserve.replicas.cluster import local_ray, ray_at
from jaxserve.server.options import ServerOptions
from jaxserve.server.port import Port
from jaxserve.server.serve import check_options

logger = logging.getLogger(__name__)


def check_replicable(options: ServerOptions) -> None:
    for what, is_wanted in (
        ("--record-trace", options.trace_file),
        ("--profile-dir", options.profile_dir),
        ("--enable-sleep-mode with VLLM_SERVER_DEV_MODE", options.has_sleep_routes),
        ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", options.has_adapter_routes),
    ):
        if is_wanted:
            raise StartupError(f"{what} works on one engine, and not on replicas")
    if options.api_server_count > 1:
        logger.info("--api-server-count has no effect: each replica has its own API server")


def serve_on_ray(config: EngineConfig, options: ServerOptions, scale: ScaleFlags) -> None:
    check_replicable(options)
    if not find_spec("ray"):
        raise StartupError("replicas need Ray Serve: install jaxserve with its ray extra")
    if is_local := scale.ray_address is None:  # Otherwise the files and the port are elsewhere.
        check_options(options)
        config = pinned(config)
        with (port := Port(options.host, options.port)).socket:
            options = replace(options, port=port.socket.getsockname()[1])
    elif not options.port:
        raise StartupError("--port 0 works only on a local Ray")
    with local_ray() if scale.ray_address is None else ray_at(scale.ray_address):
        from jaxserve.replicas import launch

        exit_on_signals()  # Ray has put in a handler of its own.
        if is_local:  # A cluster may grow.
            launch.check_gpus(config, scale.data_parallel_size)
        launch.serve_replicas(config, options, set_up_replica, scale.data_parallel_size)
