"""Builds a model on its devices, packing its weights as they arrive."""

import ctypes
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxserve.compilation.programs import ProgramCache
from jaxserve.layers.decoder import Decoder
from jaxserve.layers.parameter import Parameter, weighted_layers, with_layers
from jaxserve.layers.residual import AXIS
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.formats import Quantised
from jaxserve.ops.interface import DenseOps
from jaxserve.ops.noise import uniform_bits
from jaxserve.utils.progress import progress_bar
from jaxserve.weights.checkpoint import Reader
from jaxserve.weights.layout import ALL
from jaxserve.weights.parts import Part, new_module, pack_layers, parts_of
from jaxserve.weights.sharding import on_each_device, partition, spread, spread_quantised

T = TypeVar("T")

_MOST_VALUES = 2**25
"""That are read before they are packed, unless one product has more."""


def load_decoder(
    spec: ModelSpec, reader: Reader | None, ops: DenseOps, dtype: np.dtype, mesh: Mesh, seed: int
) -> Decoder:
    """A device gets only its share of each parameter. Without a reader, they are random."""
    programs, packers, modules = ProgramCache(mesh, (spec, ops)), {}, []

    def pack_run(part: Part, run: slice, parameters: list[Parameter], experts: slice) -> Any:
        if (name := f"pack_{part.kind}_{run.start}") not in packers:
            packers[name] = programs.jit(name, partial(pack_layers, spec, ops, mesh, part, run))
        arrays = {own.name: read(part.prefix + own.name, experts) for own in parameters}
        return jax.block_until_ready(packers[name](arrays))

    with _source(spec.parameters, spec.num_shards, reader, dtype, mesh, seed) as read:
        for part in parts_of(spec):
            module, layers = new_module(spec, part), []
            for run, parameters in _runs(module):
                layers += _in_pieces(partial(pack_run, part, run, parameters), parameters, mesh)
            modules.append(with_layers(module, iter(layers)))
    decoder = Decoder(modules[0], modules[1:])
    prefer_huge_pages(decoder)
    return decoder


def _runs(module: nnx.Module) -> Iterator[tuple[slice, list[Parameter]]]:
    """Its layers, in runs that are each packed at once."""
    layers = [layer for _, layer in weighted_layers(module)]
    start, parameters = 0, list[Parameter]()
    for index, layer in enumerate(layers):
        if parameters and sum(own.size for own in (*parameters, *layer.parameters)) > _MOST_VALUES:
            yield slice(start, index), parameters
            start, parameters = index, []
        parameters += layer.parameters
    yield slice(start, len(layers)), parameters


def _in_pieces(pack: Callable[[slice], T], parameters: list[Parameter], mesh: Mesh) -> T:
    """Many experts are packed a few at a time, into arrays that have room for them all."""
    size = sum(own.size for own in parameters)
    if size <= _MOST_VALUES or not all(own.has_experts for own in parameters):
        return pack(ALL)
    count = parameters[0].shape[0]
    most = max(count * _MOST_VALUES // size, 1)
    step = max(n for n in range(1, most + 1) if count % n == 0)
    widen, write = _piece_programs(mesh, count // step)
    packed = widen(pack(slice(0, step)))
    for start in range(step, count, step):
        piece = pack(slice(start, start + step))
        packed = jax.block_until_ready(write(packed, piece, np.int32(start)))
    return packed


@cache
def _piece_programs(mesh: Mesh, num_pieces: int) -> tuple[Callable, Callable]:
    def widen(first: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.concatenate([leaf] * num_pieces), first)

    def write(packed: Any, piece: Any, start: Array) -> Any:
        update = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(update, packed, piece)

    split = jax.P(AXIS)
    return (
        jax.jit(on_each_device(widen, mesh, (split,), split)),
        jax.jit(on_each_device(write, mesh, (split, split, jax.P()), split), donate_argnums=0),
    )


def load_whole(
    create: Callable[[Callable[[str], Array]], T],
    parameters: Mapping[str, Parameter],
    reader: Reader | None,
    dtype: np.dtype,
    mesh: Mesh,
    seed: int,
) -> T:
    """A drafter, of which every device gets all. The `repr` of `create` keys its program."""
    build = ProgramCache(mesh, create).jit("pack_whole", lambda arrays: create(arrays.__getitem__))
    with _source(parameters, 1, reader, dtype, mesh, seed) as read:
        module = build({name: read(name, ALL) for name in parameters})
    prefer_huge_pages(module)
    return module


def place(array: np.ndarray, sharding: NamedSharding) -> Array:
    """Unlike `device_put`, it doesn't first compare the array with every other host's."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


@contextmanager
def _source(
    parameters: Mapping[str, Parameter],
    num_shards: int,
    reader: Reader | None,
    dtype: np.dtype,
    mesh: Mesh,
    seed: int,
) -> Iterator[Callable[[str, slice], Array]]:
    """Yields a function that puts a parameter, or a part of its first axis, on the devices."""

    @cache
    def randomizer(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[Array], Array]:
        return ProgramCache(mesh, (shape, dtype)).jit("random", partial(_random, shape, dtype))

    with progress_bar("Loading weights", sum(own.size for own in parameters.values())) as advance:

        def read(name: str, part: slice) -> Array:
            parameter = parameters[name]
            shape = len(range(parameter.shape[0])[part]), *parameter.shape[1:]
            sharding = NamedSharding(mesh, partition(parameter, num_shards))
            on_host = reader(name, part) if reader else None
            if isinstance(on_host, Quantised):
                on_host = spread_quantised(parameter, num_shards, replace(on_host, dtype=dtype))
                array = jax.tree.map(lambda own: place(own, sharding), on_host)
            elif on_host is not None:
                on_host = on_host.astype(parameter.dtype(dtype), copy=False)
                array = place(spread(parameter, num_shards, on_host, np), sharding)
            else:
                key = np.array(
                    [[zlib.crc32(name.encode(), part.start or 0), seed % 2**32]], np.uint32
                )
                everywhere = place(key, NamedSharding(mesh, jax.P()))
                noise = randomizer(shape, parameter.dtype(dtype))(everywhere)
                array = jax.device_put(spread(parameter, num_shards, noise), sharding)
            advance(math.prod(shape))
            # Waiting keeps the reading from running ahead of the packing, and piling up.
            return jax.block_until_ready(array)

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
