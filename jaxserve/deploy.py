"""What a Ray Serve config file names: `import_path: jaxserve.deploy:application`."""

from collections.abc import Mapping
from typing import Any

import yaml
from ray import serve

from jaxserve.cli.config_file import flags_in, with_config_file
from jaxserve.cli.parser import Command, UsageError
from jaxserve.cli.process import set_up_replica
from jaxserve.cli.replicas import check_replicable
from jaxserve.cli.scale_flags import ScaleFlags
from jaxserve.cli.serve import ConfigFile, with_environment
from jaxserve.cli.spelling import flag_name
from jaxserve.cli.vllm_flags import add_vllm_flags
from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.replicas.application import build_application
from jaxserve.server.options import ServerOptions

__all__ = ["application"]

_SERVES_OWN = ("--host", "--port", "--ssl-certfile", "--ssl-keyfile", "--ray-address")


def application(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the flags of `jaxserve serve`, as its `--config` file has them."""
    _check(args)
    command = Command(_build, "jaxserve serve", add_help=False)
    add_vllm_flags(command)
    arguments = flags_in(yaml.safe_dump(dict(args)), "args", command)
    try:
        return command.run(with_config_file(arguments, command))
    except UsageError as error:
        raise StartupError(str(error)) from error


def _build(
    engine: EngineConfig, options: ServerOptions, scale: ScaleFlags, config: ConfigFile = None
) -> serve.Application:
    if scale.hosts(engine):
        raise StartupError("a replica can't span hosts: drop nnodes")
    options = with_environment(options, engine)
    check_replicable(options)
    return build_application(engine, options, set_up_replica, scale.data_parallel_size)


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
