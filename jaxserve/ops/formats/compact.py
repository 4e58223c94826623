"""Rounds floats to `compact4`, which `pallas_kernels.codes` describes. It needs no data."""

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.quantize import row_peaks
from pallas_kernels.codes import LEAST_ZERO, compact_scale, compact_zero

_TOP_CODE = _TOP_SCALE = 15


def to_compact(matrix: Array, size: int, across: str | None) -> tuple[Array, Array, Array]:
    """Codes, a scale for each output, and an entry for each group of `size` inputs."""
    outputs, inputs = matrix.shape
    padded = jnp.pad(matrix, ((0, 0), (0, -inputs % size)))
    x = padded.reshape(outputs, -1, size).astype(jnp.float32)
    low, high = x.min(axis=2), x.max(axis=2)

    # The zero points on each side of the best one, and the least step that reaches both ends.
    best = -_TOP_CODE * low / jnp.where(high > low, high - low, 1)
    zeros = [jnp.clip(side(best), LEAST_ZERO, LEAST_ZERO + 7) for side in (jnp.floor, jnp.ceil)]
    steps = [jnp.maximum(high / (_TOP_CODE - zero), -low / zero) for zero in zeros]
    scales = row_peaks(jnp.minimum(*steps), across)[:, None] / _TOP_SCALE
    unit = jnp.where(scales > 0, scales, 1)

    # The next finer step clips the ends a little, and often gains more than that on the rest.
    entries, least = jnp.zeros(low.shape, jnp.int32), jnp.full(low.shape, jnp.inf)
    for zero, step in zip(zeros, steps, strict=True):
        nearest = _scale_level(step / unit)
        for level in (nearest, jnp.maximum(nearest - 1, 0)):
            tried = level << 3 | zero.astype(jnp.int32) - LEAST_ZERO
            error = _error(x / unit[..., None], tried)
            entries, least = jnp.where(error < least, tried, entries), jnp.minimum(error, least)
    codes, _ = _round(x / unit[..., None], entries)
    codes = codes.astype(jnp.uint8).reshape(outputs, -1)[:, :inputs]
    return codes, scales, entries.astype(jnp.uint8)


def _scale_level(scale: Array) -> Array:
    """Undoes `compact_scale`, to the nearest level."""
    bits = lax.bitcast_convert_type(jnp.clip(scale, 1, _TOP_SCALE), jnp.int32)
    return (bits - (127 << 23) + (1 << 19)) >> 20


def _round(x: Array, entries: Array) -> tuple[Array, Array]:
    """The nearest codes, and how far each is from its weight."""
    steps = compact_scale(entries >> 3)[..., None]
    exact = x / steps + compact_zero(entries & 7)[..., None]
    codes = jnp.clip(jnp.round(exact), 0, _TOP_CODE)
    return codes, (codes - exact) * steps


def _error(x: Array, entries: Array) -> Array:
    """Each group's. A large weight counts for more, as it does in a model's output."""
    importance = x * x + (x * x).mean(axis=2, keepdims=True)
    return (importance * jnp.square(_round(x, entries)[1])).sum(axis=2)
