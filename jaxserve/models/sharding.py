"""Which share of each parameter a device holds. A device's shares make up a narrower model."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelSpec

AXIS = "model"
OUTPUTS, INPUTS = -2, -1

RULES = {
    **dict.fromkeys(("embedding", "head"), OUTPUTS),
    **dict.fromkeys(("query", "key", "value"), OUTPUTS),
    **dict.fromkeys(("query_bias", "key_bias", "value_bias"), -1),
    **dict.fromkeys(("gate", "up", "expert_gate", "expert_up"), OUTPUTS),
    **dict.fromkeys(("output", "down", "expert_down"), INPUTS),
}
"""The dimension along which a parameter is split. Norms and routers are whole on every device."""

_BY_KV_HEAD = ("key", "value", "key_bias", "value_bias")


def check_size(spec: ModelSpec, size: int) -> None:
    if size not in (sizes := sizes_that_work(spec)):
        raise StartupError(
            f"a model with {spec.num_heads} heads and {spec.num_kv_heads} KV heads can't be split "
            f"over {size} devices: tensor_parallel_size can be {', '.join(map(str, sizes))}"
        )


def sizes_that_work(spec: ModelSpec) -> list[int]:
    """Each device needs equally many heads, with the KV heads that those read."""
    heads, kv_heads = spec.num_heads, spec.num_kv_heads
    return [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)]


def partition(spec: ModelSpec, name: str, ndim: int) -> PartitionSpec:
    """Of a parameter that has been through `spread`."""
    if name not in RULES or spec.num_shards == 1:
        return jax.P()
    return jax.P(*[None] * (ndim + RULES[name]), AXIS)


def canonical_partition(spec: ModelSpec, name: str, shape: tuple[int, ...]) -> PartitionSpec:
    """Of a parameter as users hold it. It is whole where `spread` would change it."""
    divides = name in RULES and shape[RULES[name]] % spec.num_shards == 0
    return partition(spec, name, len(shape)) if divides and _copies(spec, name) == 1 else jax.P()


def spread(spec: ModelSpec, name: str, array: Any, numpy: ModuleType = jnp) -> Any:
    """Makes it divide: KV heads are repeated, and the vocabulary and MLPs padded with zeros."""
    if name not in RULES:
        return array
    axis = RULES[name]
    if (copies := _copies(spec, name)) > 1:
        heads = np.arange(array.shape[axis]).reshape(spec.num_kv_heads, -1)
        return numpy.take(array, heads.repeat(copies, axis=0).ravel(), axis)
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % spec.num_shards
    return numpy.pad(array, widths) if widths[axis][1] else array


def unspread(spec: ModelSpec, name: str, array: Array, shape: tuple[int, ...]) -> Array:
    if (copies := _copies(spec, name)) > 1:
        heads = np.arange(array.shape[RULES[name]]).reshape(spec.num_shards, -1)
        return jnp.take(array, heads[::copies].ravel(), RULES[name])
    return array[tuple(map(slice, shape))]


def own_share(spec: ModelSpec, name: str, array: Array) -> Array:
    """Within `on_each_device`, this device's share of an array that all of them hold whole."""
    if spec.num_shards == 1:
        return array
    array, axis = spread(spec, name, array), RULES[name] % array.ndim
    size = array.shape[axis] // spec.num_shards
    return lax.dynamic_slice_in_dim(array, lax.axis_index(AXIS) * size, size, axis)


def on_each_device(function: Callable, mesh: Mesh, takes: tuple, gives: Any) -> Callable:
    """Kernels don't say how their results vary over the mesh, so JAX can't check that."""
    if mesh.size == 1:
        return function

    # Passing `shard_map` an empty array crashes jax 0.11.2, so each device makes its own.
    def refill(whole: Any, spec: PartitionSpec, share: Array | None) -> Array:
        if share is None:
            return jnp.zeros(NamedSharding(mesh, spec).shard_shape(whole.shape), whole.dtype)
        return share

    @wraps(function)
    def mapped(*arguments: Any) -> Any:
        specs = jax.tree.broadcast(takes, arguments)

        @partial(jax.shard_map, mesh=mesh, in_specs=takes, out_specs=gives, check_vma=False)
        def on_one(*shares: Any) -> Any:
            return function(*jax.tree.map(refill, arguments, specs, shares))

        return on_one(*jax.tree.map(lambda array: array if np.size(array) else None, arguments))

    return mapped


def _copies(spec: ModelSpec, name: str) -> int:
    return max(spec.num_shards // spec.num_kv_heads, 1) if name in _BY_KV_HEAD else 1
