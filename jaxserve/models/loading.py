"""Builds a model on its devices, packing its weights as they arrive."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxserve.compilation.programs import ProgramCache
from jaxserve.models import parts
from jaxserve.models.checkpoint import Reader
from jaxserve.models.decoder import Decoder
from jaxserve.models.huge_pages import prefer_huge_pages
from jaxserve.models.layer import ParameterSource
from jaxserve.models.parameters import Flat
from jaxserve.models.sharding import partition, spread
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import DenseOps
from jaxserve.ops.noise import uniform_bits
from jaxserve.utils.progress import progress_bar

T = TypeVar("T")


def load_decoder(
    spec: ModelSpec, reader: Reader | None, ops: DenseOps, dtype: np.dtype, mesh: Mesh, seed: int
) -> Decoder:
    """A device gets only its share of each parameter. Without a reader, they are random."""
    programs = ProgramCache(mesh, (spec, ops))

    @cache
    def packer(kind: int | None) -> Callable[[Flat], Any]:
        return programs.jit(f"pack_{kind}", partial(parts.pack, spec, ops, mesh, kind))

    with _source(spec, spec.parameter_shapes(), reader, dtype, mesh, seed) as read:
        ends, *layers = (
            jax.block_until_ready(
                packer(part.kind)({name: read(part.prefix + name) for name in part.shapes})
            )
            for part in parts.parts_of(spec)
        )
    prefer_huge_pages(decoder := Decoder(spec, ops, ends, layers))
    return decoder


def load_whole(
    create: Callable[[ParameterSource], T],
    spec: ModelSpec,
    shapes: Shapes,
    reader: Reader | None,
    dtype: np.dtype,
    mesh: Mesh,
    seed: int,
) -> T:
    """A drafter, of which every device gets all. The `repr` of `create` keys its program."""
    pack = ProgramCache(mesh, create).jit("pack_whole", lambda arrays: create(arrays.__getitem__))
    with _source(spec, shapes, reader, dtype, mesh, seed) as read:
        module = pack({name: read(name) for name in shapes})
    prefer_huge_pages(module)
    return module


def place(array: np.ndarray, sharding: NamedSharding) -> Array:
    """Unlike `device_put`, it doesn't first compare the array with every other host's."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


@contextmanager
def _source(
    spec: ModelSpec, shapes: Shapes, reader: Reader | None, dtype: np.dtype, mesh: Mesh, seed: int
) -> Iterator[ParameterSource]:
    @cache
    def randomizer(shape: tuple[int, ...]) -> Callable[[Array], Array]:
        return ProgramCache(mesh, (shape, dtype)).jit("random", partial(_random, shape, dtype))

    with progress_bar("Loading weights", sum(map(math.prod, shapes.values()))) as advance:

        def read(path: str) -> Array:
            name, shape = path.rpartition(".")[2], shapes[path]
            sharding = NamedSharding(mesh, partition(spec, name, len(shape)))
            if reader:
                on_host = spread(spec, name, reader(path).astype(dtype, copy=False), np)
                array = place(on_host, sharding)
            else:
                key = np.array([[zlib.crc32(path.encode()), seed % 2**32]], np.uint32)
                noise = randomizer(shape)(place(key, NamedSharding(mesh, jax.P())))
                array = jax.device_put(spread(spec, name, noise), sharding)
            advance(math.prod(shape))
            # Waiting keeps the reading from running ahead of the packing, and piling up.
            return array.block_until_ready()

        yield read


def _random(shape: tuple[int, ...], dtype: np.dtype, key: Array) -> Array:
    """Scaled to keep activations near 1. `jax.random` takes minutes over a large model on a CPU."""
    noise = uniform_bits(key, math.prod(shape)).reshape(shape).astype(jnp.float32) / 2.0**31 - 1
    return (1 + noise / 10 if len(shape) == 1 else noise * math.sqrt(3 / shape[-1])).astype(dtype)
