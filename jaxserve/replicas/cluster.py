"""The Ray that replicas run on. Ray reads some settings as it is imported, so this comes first."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxserve.errors import StartupError

_ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def local_ray() -> Iterator[None]:
    """It listens on loopback, contacts nothing else, and takes no other user's jobs."""
    os.environ.update(_ON_LOOPBACK)
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    import ray

    home = {"HOME": str(Path.home())}
    with tempfile.TemporaryDirectory(prefix="jaxserve-ray-") as spare, ExitStack() as on_exit:
        # Without this file, Ray asks cloud metadata addresses where it is, even with no statistics.
        (Path(spare) / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=spare, PYTHONUSERBASE=site.getuserbase())
        on_exit.callback(ray.shutdown)
        try:
            ray.init(
                "local",
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": home},  # The replicas need the user's caches.
            )
        finally:
            os.environ.update(home)
        yield


@contextmanager
def ray_at(address: str) -> Iterator[None]:
    os.environ.update(
        _ON_LOOPBACK
    )  # Or Ray looks for a route to the internet, to replace localhost.
    import ray

    if address.strip() in ("", "local"):  # Ray would start one, with its own defaults.
        raise StartupError(
            "--ray-address needs a cluster's HOST:PORT. Leave it out for a local Ray"
        )
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(f"can't reach Ray at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
