"""Builds a decoder on a device, packing each matrix as it arrives."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding

from jaxserve.models.checkpoint import Checkpoint, Reader
from jaxserve.models.decoder import Decoder
from jaxserve.models.huge_pages import prefer_huge_pages
from jaxserve.models.layer import ParameterSource
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import DenseOps
from jaxserve.ops.noise import uniform_bits
from jaxserve.progress import progress_bar

T = TypeVar("T")


def load_decoder(
    spec: ModelSpec,
    checkpoint: Checkpoint | None,
    ops: DenseOps,
    dtype: np.dtype,
    sharding: Sharding,
    seed: int,
) -> Decoder:
    create, reader = partial(Decoder, spec, ops), checkpoint.read if checkpoint else None
    return load_module(create, spec.parameter_shapes(), reader, dtype, sharding, seed)


def load_module(
    create: Callable[[ParameterSource], T],
    shapes: Shapes,
    reader: Reader | None,
    dtype: np.dtype,
    sharding: Sharding,
    seed: int,
) -> T:
    """Without a reader, the weights are random."""
    with progress_bar("Loading weights", sum(map(math.prod, shapes.values()))) as advance:

        def read(name: str) -> Array:
            if reader:
                array = jax.device_put(reader(name).astype(dtype, copy=False), sharding)
            else:
                key = np.array([[zlib.crc32(name.encode()), seed % 2**32]], np.uint32)
                array = _random(jax.device_put(key, sharding), shapes[name], dtype)
            advance(array.size)
            # Waiting keeps the reading from running ahead of the packing, and piling up.
            return array.block_until_ready()

        module = create(read)
    prefer_huge_pages(module)
    return module


@partial(jax.jit, static_argnums=(1, 2))
def _random(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Scaled to keep activations near 1. `jax.random` takes minutes over a large model on a CPU."""
    noise = uniform_bits(key, math.prod(shape)).reshape(shape).astype(jnp.float32) / 2.0**31 - 1
    return (1 + noise / 10 if len(shape) == 1 else noise * math.sqrt(3 / shape[-1])).astype(dtype)
