"""The devices that an engine runs on."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxserve.errors import StartupError
from jaxserve.layers.residual import AXIS
from jaxserve.utils.checks import brief


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def choose_mesh(size: int, num_hosts: int = 1) -> Mesh:
    """Each host gives equally many of its first devices."""
    try:
        hosts = range(num_hosts) if num_hosts > 1 else [jax.process_index()]
        by_host = [jax.local_devices(host) for host in hosts]
    except (RuntimeError, AssertionError) as error:
        cause = str(error) or "check JAX_PLATFORMS, and that the cuda extra is installed"
        raise StartupError(f"JAX found no device: {cause}") from error
    each = size // num_hosts
    if len(fewest := min(by_host, key=len)) < each:
        where = " on each host" if num_hosts > 1 else ""
        hint = f": JAX_NUM_CPU_DEVICES={each} simulates them" if fewest[0].platform == "cpu" else ""
        raise StartupError(
            f"tensor_parallel_size {size} needs {each} devices{where}, "
            f"and JAX finds {len(fewest)}{hint}"
        )
    return mesh_of([device for devices in by_host for device in devices[:each]])


class CallersMesh:
    """The model is split along its axis named `model`, or else over all of its devices."""

    def __init__(self, mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise StartupError(f"mesh must be a jax.sharding.Mesh with devices, not {brief(mesh)}")
        if mesh.is_multi_process:
            raise StartupError("mesh spans hosts, which only `jaxserve serve --nnodes` can")
        self._given, has_axis = mesh, AXIS in mesh.axis_names
        self._axes = AXIS if has_axis else mesh.axis_names
        # The same devices in the same order, without the caller's axis types.
        self.mesh = (
            Mesh(mesh.devices, mesh.axis_names) if has_axis else mesh_of([*mesh.devices.flat])
        )
        self.size: int = self.mesh.shape[AXIS]

    def adopt(self, array: Array) -> Array:
        """An array of the engine's, as one of the caller's. Nothing moves."""
        spec = jax.P(*(axis and self._axes for axis in array.sharding.spec))  # type: ignore[attr-defined]
        return jax.device_put(array, NamedSharding(self._given, spec))
