"""Rounds floats to `compact4`, which `pallas_kernels.codes` describes. It needs no data."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.codes import LEAST_ZERO, compact_scale, compact_zero

_TOP_CODE, _TOP_SCALE = 15, 15.5
_WEIGHTS_AT_ONCE = 2**15  # What the search makes of them stays in a CPU's cache.
_LEAST_BALANCE, _BAND_OUTPUTS = 2**-6, 128


def input_balance(matrix: Array) -> Array:
    """How large each input's weights are, beside the rest of their rows.

    Without it a group's step drowns the small ones, which are those of the largest activations.
    In a fused matrix the values' are often small just where the queries' are large. So this is a
    harmonic mean over bands of outputs, in which the small ones count most.
    """
    squares = jnp.square(matrix.astype(jnp.float32))
    rows = squares.mean(axis=1, keepdims=True)
    shares = jnp.where(rows > 0, squares / jnp.where(rows > 0, rows, 1), 1)
    height = min(_BAND_OUTPUTS, len(matrix))
    bands = shares[: len(matrix) // height * height].reshape(-1, height, matrix.shape[1])
    return lax.rsqrt((1 / jnp.maximum(bands.mean(axis=1), _LEAST_BALANCE**2)).mean(axis=0))


def to_compact(matrix: Array, balance: Array, size: int) -> tuple[Array, Array, Array]:
    """Codes, a scale for each output, and an entry for each group of `size` inputs."""
    inputs = matrix.shape[1]

    def round_row(row: Array) -> tuple[Array, Array, Array]:
        padded = jnp.pad(row.astype(jnp.float32) / balance, (0, -inputs % size))
        # With a group down each column, its sums are whole vectors.
        codes, scale, entries = _round_groups(padded.reshape(-1, size).T)
        return codes.T.ravel()[:inputs], scale[None], entries

    return lax.map(round_row, matrix, batch_size=max(_WEIGHTS_AT_ONCE // inputs, 1))


def _round_groups(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(axis=0), x.max(axis=0)

    # The zero points on each side of the best one, and the least step that reaches both ends.
    best = -_TOP_CODE * low / jnp.where(high > low, high - low, 1)
    zeros = [jnp.clip(side(best), LEAST_ZERO, LEAST_ZERO + 3) for side in (jnp.floor, jnp.ceil)]
    steps = [jnp.maximum(high / (_TOP_CODE - zero), -low / zero) for zero in zeros]
    scale = jnp.minimum(*steps).max() / _TOP_SCALE
    unit = jnp.where(scale > 0, scale, 1)

    first, second = (
        _scale_level(step / unit) << 2 | zero.astype(jnp.int32) - LEAST_ZERO
        for zero, step in zip(zeros, steps, strict=True)
    )
    x /= unit
    entries = jnp.where(_error(x, first) <= _error(x, second), first, second)
    return _round(x, entries)[0].astype(jnp.uint8), scale, entries.astype(jnp.uint8)


def _scale_level(scale: Array) -> Array:
    """Undoes `compact_scale`, to the nearest level."""
    bits = lax.bitcast_convert_type(jnp.clip(scale, 1, _TOP_SCALE), jnp.int32)
    return (bits - (127 << 23) + (1 << 18)) >> 19


def _round(x: Array, entries: Array) -> tuple[Array, Array]:
    """The nearest codes, and how far each is from its weight."""
    steps = compact_scale(entries >> 2)[None]
    exact = x * (1 / steps) + compact_zero(entries & 3)[None]
    codes = jnp.clip(jnp.round(exact), 0, _TOP_CODE)
    return codes, (codes - exact) * steps


def _error(x: Array, entries: Array) -> Array:
    """Each group's. A large weight counts for more, as it does in a model's output."""
    importance = x * x + (x * x).mean(axis=0, keepdims=True) / 4
    return (importance * jnp.square(_round(x, entries)[1])).sum(axis=0)
