"""`jaxserve serve` with replicas: deploys the application, waits for a signal, and removes it."""

import logging
import re
import signal
import threading
from typing import Any

import ray
from ray import serve

from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.replicas.application import build_application, gpus_for
from jaxserve.replicas.replica import SetUp
from jaxserve.server.options import KEEP_ALIVE_SECONDS, ServerOptions

logger = logging.getLogger(__name__)

_NAME = "jaxserve"
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


def check_gpus(config: EngineConfig, count: int) -> None:
    """Ray would wait for ever for the missing ones."""
    if (needed := count * gpus_for(config)) > (found := ray.cluster_resources().get("GPU", 0)):
        raise StartupError(f"{count} replicas need {needed} GPUs, and Ray finds {found:g}")


def serve_replicas(config: EngineConfig, options: ServerOptions, set_up: SetUp, count: int) -> None:
    """Returns after SIGINT or SIGTERM."""
    stop = threading.Event()
    serve.start(http_options=_http(options), logging_config=_LOGGING)
    if _NAME in serve.status().applications:
        raise StartupError(f"this Ray cluster has an application named {_NAME} already")
    try:
        _deploy(build_application(config, options, set_up, count))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        name = options.names(config.model)[0]
        logger.info("Serving %s from %d replicas on %s", name, count, _url())
        stop.wait()
        logger.info("Stopping. Open requests have %g s", options.drain_timeout)
    finally:
        serve.delete(_NAME)


def _deploy(application: serve.Application) -> None:
    try:
        serve.run(application, name=_NAME, logging_config=_LOGGING)
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        status = serve.status().applications.get(_NAME)
        tracebacks = "\n".join(d.message for d in status.deployments.values()) if status else ""
        causes = re.findall(r"^jaxserve\.errors\.\w+: (.+)", tracebacks, re.MULTILINE)
        raise StartupError(
            causes[-1] if causes else f"the replicas didn't start: {error}"
        ) from error


def _http(options: ServerOptions) -> dict[str, Any]:
    http: dict[str, Any] = {"host": options.host, "port": options.port}
    if certificate := options.ssl_certfile:  # Ray wants both named, even if one file holds them.
        http["ssl_certfile"] = str(certificate.absolute())
        http["ssl_keyfile"] = str((options.ssl_keyfile or certificate).absolute())
    return http | {"keep_alive_timeout_s": KEEP_ALIVE_SECONDS}


def _url() -> str:
    """A Serve that was running already has kept its own options."""
    http = serve.context._get_global_client().http_config  # type: ignore[union-attr]
    host = f"[{http.host}]" if ":" in str(http.host) else http.host
    return f"{'https' if http.ssl_certfile else 'http'}://{host}:{http.port}"
