"""Rounds floats to `compact4`, which `pallas_kernels.codes` describes. It needs no data."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.quantize import row_peaks
from pallas_kernels.codes import LEAST_ZERO, ZERO_STEP, compact_scale, compact_zero

_TOP_CODE = _TOP_SCALE = 15
_TOP_ZERO = LEAST_ZERO + 7 * ZERO_STEP


def to_compact(matrix: Array, size: int, across: str | None) -> tuple[Array, Array, Array]:
    """Codes, a scale for each output, and an entry for each group of `size` inputs."""
    outputs, inputs = matrix.shape
    padded = jnp.pad(matrix, ((0, 0), (0, -inputs % size)))
    x = padded.reshape(outputs, -1, size).astype(jnp.float32)
    low, high = x.min(axis=2), x.max(axis=2)

    # The least step that reaches both of a group's ends from a zero point that exists.
    reach = jnp.maximum(high / (_TOP_CODE - LEAST_ZERO), -low / _TOP_ZERO)
    steps = jnp.maximum((high - low) / _TOP_CODE, reach)
    scales = row_peaks(steps, across)[:, None] / _TOP_SCALE
    unit = jnp.where(scales > 0, scales, 1)
    nearest = _scale_level(steps / unit)

    # The next finer step clips the ends a little, and often gains more than that on the rest.
    fit = partial(_entries, (low + high) / 2 / unit)
    coarse, fine = fit(nearest), fit(jnp.maximum(nearest - 1, 0))
    entries = jnp.where(_error(x, unit, fine) < _error(x, unit, coarse), fine, coarse)
    codes, _ = _round(x, unit, entries)
    codes = codes.astype(jnp.uint8).reshape(outputs, -1)[:, :inputs]
    return codes, scales, entries.astype(jnp.uint8)


def _scale_level(scale: Array) -> Array:
    """Undoes `compact_scale`, to the nearest level."""
    bits = lax.bitcast_convert_type(jnp.clip(scale, 1, _TOP_SCALE), jnp.int32)
    return (bits - (127 << 23) + (1 << 19)) >> 20


def _entries(middles: Array, levels: Array) -> Array:
    """With the zero points that centre the codes on each group's range."""
    zeros = _TOP_CODE / 2 - middles / compact_scale(levels)
    return levels << 3 | jnp.clip(jnp.round((zeros - LEAST_ZERO) / ZERO_STEP), 0, 7).astype(
        jnp.int32
    )


def _round(x: Array, unit: Array, entries: Array) -> tuple[Array, Array]:
    """The nearest codes, and how far each is from its weight."""
    steps = (compact_scale(entries >> 3) * unit)[..., None]
    exact = x / steps + compact_zero(entries & 7)[..., None]
    codes = jnp.clip(jnp.round(exact), 0, _TOP_CODE)
    return codes, (codes - exact) * steps


def _error(x: Array, unit: Array, entries: Array) -> Array:
    return jnp.square(_round(x, unit, entries)[1]).sum(axis=2)
