"""jaxserve serve"""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from jaxserve.cli.process import allow_many_sockets, set_up_jax_for_hosts
from jaxserve.cli.scale_flags import ScaleFlags
from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.server.options import ServerOptions
from jaxserve.utils.flags import Flag

logger = logging.getLogger(__name__)

ConfigFile = Annotated[Path | None, Flag("Flags as YAML. Those given here win.", "FILE")]

_ADAPTER_ROUTES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def serve(
    engine: EngineConfig, options: ServerOptions, scale: ScaleFlags, config: ConfigFile = None
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from jaxserve.cli.replicas import serve_on_ray
    from jaxserve.server.serve import serve
    from jaxserve.server.several_hosts import serve_on_hosts

    options = with_environment(options, engine)
    allow_many_sockets()
    if hosts := scale.hosts(engine):
        if options.has_sleep_routes:
            raise StartupError("--enable-sleep-mode works on one host: drop it, or --nnodes")
        set_up_jax_for_hosts()
        serve_on_hosts(engine, options, hosts)
    elif scale.uses_ray:
        serve_on_ray(engine, options, scale)
    else:
        serve(engine, options)


def with_engine_settings(options: ServerOptions, engine: EngineConfig) -> ServerOptions:
    """Checks the options against the engine's settings, and adds what those say."""
    if options.lora_modules and not engine.enable_lora:
        raise StartupError("--lora-modules needs --enable-lora")
    named_parser = (engine.structured_outputs_config or {}).get("reasoning_parser")
    return replace(options, reasoning_parser=options.reasoning_parser or named_parser or None)


def with_environment(options: ServerOptions, engine: EngineConfig) -> ServerOptions:
    """Adds what the engine's settings and vLLM's variables say."""
    key = os.environ.get("VLLM_API_KEY")
    has_dev_routes = os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    if options.enable_sleep_mode and not has_dev_routes:
        logger.info("--enable-sleep-mode has no effect: its routes need VLLM_SERVER_DEV_MODE=1")
    return replace(
        with_engine_settings(options, engine),
        api_keys=options.api_keys or ((key.strip(),) if key else ()),
        has_adapter_routes=os.environ.get(_ADAPTER_ROUTES, "").strip().lower() in ("1", "true"),
        has_dev_routes=has_dev_routes,
    )
