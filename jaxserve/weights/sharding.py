"""Which share of each parameter a device holds. A device's shares make up a narrower model."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.errors import StartupError
from jaxserve.layers.parameter import OUTPUTS, Parameter
from jaxserve.layers.residual import AXIS
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.formats.grouped import WHOLE_ROW, Grouped, Quantised


def check_size(spec: ModelSpec, size: int) -> None:
    if size not in (sizes := sizes_that_work(spec)):
        raise StartupError(
            f"a model with {spec.num_heads} heads and {spec.num_kv_heads} KV heads can't be split "
            f"over {size} devices: tensor_parallel_size can be {', '.join(map(str, sizes))}"
        )


def sizes_that_work(spec: ModelSpec) -> list[int]:
    caches = {cache for cache in spec.caches if cache}
    sizes = range(1, spec.num_heads + 1)
    return [size for size in sizes if all(cache.splits_over(size) for cache in caches)]


def partition(parameter: Parameter, num_shards: int) -> PartitionSpec:
    """Of a parameter that has been through `spread`."""
    if parameter.split is None or num_shards == 1:
        return jax.P()
    return jax.P(*[None] * (len(parameter.shape) + parameter.split), AXIS)


def canonical_partition(parameter: Parameter, num_shards: int) -> PartitionSpec:
    """Of a parameter as users hold it. It is whole where `spread` would change it."""
    is_unchanged = parameter.on_device(num_shards).size * num_shards == parameter.size
    return partition(parameter, num_shards) if is_unchanged else jax.P()


def spread(parameter: Parameter, num_shards: int, array: Any, numpy: ModuleType = jnp) -> Any:
    """Makes it divide: KV heads are repeated, and anything else is padded with zeros."""
    if (axis := parameter.split) is None:
        return array
    if (copies := parameter.copies(num_shards)) > 1:
        heads = np.arange(array.shape[axis]).reshape(num_shards // copies, -1)
        return numpy.take(array, heads.repeat(copies, axis=0).ravel(), axis)
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % num_shards
    return numpy.pad(array, widths) if widths[axis][1] else array


def spread_quantised(parameter: Parameter, num_shards: int, matrix: Quantised) -> Quantised:
    """Makes each of its arrays divide along that same axis. What all need is repeated."""

    def repeat(array: np.ndarray | None) -> np.ndarray | None:
        return None if array is None else np.concatenate([array] * num_shards, parameter.split)

    own = partial(spread, parameter, num_shards, numpy=np)
    if parameter.split is None or num_shards == 1:
        return matrix
    if parameter.split == OUTPUTS:
        return replace(matrix.with_outputs(own), index=repeat(matrix.index))
    format, codes, scales = matrix.format, own(matrix.codes), repeat(matrix.scales)
    if not isinstance(format, Grouped) or format.is_indexed or format.size == WHOLE_ROW:
        index = None if matrix.index is None else own(matrix.index)
        return replace(
            matrix, codes=codes, scales=scales, entries=repeat(matrix.entries), index=index
        )
    # A share may end within a group, which then becomes several.
    size = math.gcd(format.size, codes.shape[-1] // num_shards)
    groups = np.arange(0, codes.shape[-1], size) // format.size
    entries = np.take(matrix.entries, groups, axis=-1, mode="clip")
    return replace(
        matrix, format=replace(format, size=size), codes=codes, scales=scales, entries=entries
    )


def unspread(parameter: Parameter, num_shards: int, array: Array) -> Array:
    axis, copies = parameter.split, parameter.copies(num_shards)
    if axis is not None and copies > 1:
        heads = np.arange(array.shape[axis]).reshape(num_shards, -1)
        return jnp.take(array, heads[::copies].ravel(), axis)
    return array[tuple(map(slice, parameter.shape))]


def own_share(parameter: Parameter, num_shards: int, array: Array) -> Array:
    """Within `on_each_device`, this device's share of an array that all of them hold whole.

    The array need match the parameter only along the axis that is split.
    """
    if parameter.split is None or num_shards == 1:
        return array
    array, axis = spread(parameter, num_shards, array), parameter.split % array.ndim
    size = array.shape[axis] // num_shards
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
