"""Builds a model on its devices, packing its weights as they arrive."""

import ctypes
import math
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxserve.compilation.programs import ProgramCache
from jaxserve.layers.decoder import Decoder
from jaxserve.layers.parameter import Parameter
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import DenseOps
from jaxserve.ops.noise import uniform_bits
from jaxserve.utils.progress import progress_bar
from jaxserve.weights.checkpoint import Reader
from jaxserve.weights.parts import pack, parts_of
from jaxserve.weights.sharding import partition, spread

T = TypeVar("T")


def load_decoder(
    spec: ModelSpec, reader: Reader | None, ops: DenseOps, dtype: np.dtype, mesh: Mesh, seed: int
) -> Decoder:
    """A device gets only its share of each parameter. Without a reader, they are random."""
    programs, packers, modules = ProgramCache(mesh, (spec, ops)), {}, []
    with _source(spec.parameters.values(), spec.num_shards, reader, dtype, mesh, seed) as read:
        for part in parts_of(spec):
            if part.kind not in packers:
                packer = partial(pack, spec, ops, mesh, part)
                packers[part.kind] = programs.jit(f"pack_{part.kind}", packer)
            arrays = {name: read(part.prefix + name) for name in part.parameters}
            modules.append(jax.block_until_ready(packers[part.kind](arrays)))
            del arrays  # Before the next part's are read.
    decoder = Decoder(modules[0], modules[1:])
    prefer_huge_pages(decoder)
    return decoder


def load_whole(
    create: Callable[[Callable[[str], Array]], T],
    shapes: Shapes,
    reader: Reader | None,
    dtype: np.dtype,
    mesh: Mesh,
    seed: int,
) -> T:
    """A drafter, of which every device gets all. The `repr` of `create` keys its program."""
    build = ProgramCache(mesh, create).jit("pack_whole", lambda arrays: create(arrays.__getitem__))
    parameters = [Parameter(name, name, shape) for name, shape in shapes.items()]
    with _source(parameters, 1, reader, dtype, mesh, seed) as read:
        module = build({name: read(name) for name in shapes})
    prefer_huge_pages(module)
    return module


def place(array: np.ndarray, sharding: NamedSharding) -> Array:
    """Unlike `device_put`, it doesn't first compare the array with every other host's."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


@contextmanager
def _source(
    parameters: Collection[Parameter],
    num_shards: int,
    reader: Reader | None,
    dtype: np.dtype,
    mesh: Mesh,
    seed: int,
) -> Iterator[Callable[[str], Array]]:
    """Yields a function that puts a parameter on the devices, by its name."""
    by_name = {parameter.name: parameter for parameter in parameters}

    @cache
    def randomizer(shape: tuple[int, ...]) -> Callable[[Array], Array]:
        return ProgramCache(mesh, (shape, dtype)).jit("random", partial(_random, shape, dtype))

    with progress_bar(
        "Loading weights", sum(parameter.size for parameter in parameters)
    ) as advance:

        def read(path: str) -> Array:
            parameter = by_name[path]
            sharding = NamedSharding(mesh, partition(parameter, num_shards))
            if reader:
                on_host = spread(parameter, num_shards, reader(path).astype(dtype, copy=False), np)
                array = place(on_host, sharding)
            else:
                key = np.array([[zlib.crc32(path.encode()), seed % 2**32]], np.uint32)
                noise = randomizer(parameter.shape)(place(key, NamedSharding(mesh, jax.P())))
                array = jax.device_put(spread(parameter, num_shards, noise), sharding)
            advance(parameter.size)
            # Waiting keeps the reading from running ahead of the packing, and piling up.
            return array.block_until_ready()

        yield read


def _random(shape: tuple[int, ...], dtype: np.dtype, key: Array) -> Array:
    """Scaled to keep activations near 1. `jax.random` takes minutes over a large model on a CPU."""
    noise = uniform_bits(key, math.prod(shape)).reshape(shape).astype(jnp.float32) / 2.0**31 - 1
    return (1 + noise / 10 if len(shape) == 1 else noise * math.sqrt(3 / shape[-1])).astype(dtype)


_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # Linux 6.1. It keeps the contents, and does nothing where it fails.


def prefer_huge_pages(weights: Any) -> None:
    if sys.platform != "linux":
        return
    pages: set[int] = set()
    for array in jax.tree.leaves(weights):
        for shard in array.addressable_shards:
            if shard.device.platform == "cpu":
                start = shard.data.block_until_ready().unsafe_buffer_pointer()
                pages.update(
                    range(start - start % _HUGE_PAGE, start + shard.data.nbytes, _HUGE_PAGE)
                )
    advise = ctypes.CDLL(None).madvise
    for page in sorted(pages):
        advise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
