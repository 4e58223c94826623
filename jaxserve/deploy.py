"""What a Ray Serve config file names: `import_path: jaxserve.deploy:application`."""

from collections.abc import Mapping
from typing import Any

import typer
import yaml
from ray import serve

from jaxserve.cli.app import serve_arguments
from jaxserve.cli.engine_flags import with_engine_flags
from jaxserve.cli.flag_groups import flag_name, with_flag_groups
from jaxserve.cli.process import set_up_replica
from jaxserve.cli.replicas import check_replicable
from jaxserve.cli.scale_flags import ScaleFlags
from jaxserve.cli.serve import ServerFlags
from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.replicas.application import build_application

__all__ = ["application"]

_SERVES_OWN = ("--host", "--port", "--ssl-certfile", "--ssl-keyfile", "--ray-address")


def application(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the flags of `jaxserve serve`, as its `--config` file has them."""
    _check(args)
    built = []

    @with_engine_flags
    @with_flag_groups
    def build(engine: EngineConfig, *, flags: ServerFlags, scale: ScaleFlags) -> None:
        if scale.hosts(engine):
            raise StartupError("a replica can't span hosts: drop nnodes")
        check_replicable(options := flags.options(engine, scale))
        built.append(build_application(engine, options, set_up_replica, scale.data_parallel_size))

    (command := typer.Typer(add_completion=False)).command(add_help_option=False)(build)
    try:
        command(serve_arguments([], yaml.safe_dump(dict(args))), standalone_mode=False)
    except typer.BadParameter as error:  # As it is, it doesn't say which flag.
        raise StartupError(error.format_message()) from error
    return built[0]


def _check(args: Mapping[str, Any]) -> None:
    for name, value in args.items():
        flag = flag_name(f"--{name.lstrip('-')}")
        if flag in _SERVES_OWN:
            raise StartupError(
                f"{name} has no place in args: Serve's http_options say where to listen"
            )
        keys = value if isinstance(value, list) else [value]
        if flag == "--api-key" and not all(isinstance(key, str | None) for key in keys):
            raise StartupError("put quotes around api-key: YAML reads 0123 as the number 83")
