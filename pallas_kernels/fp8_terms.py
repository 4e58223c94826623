"""Activations as two terms of FP8, so that FP8 weights can be multiplied as they are. Plain JAX.

One term would keep 4 of bfloat16's 8 significant bits. Two keep all 8, of every value that is
at least 2**-13 of its row's largest, so the product is still that of the dequantised weights.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

FP8 = jnp.float8_e4m3fn
LOW_WEIGHT = 2.0**-4  # What the high term leaves is at most this share of it.
_PEAK_EXPONENT = 7  # A row's largest value goes between 128 and 256; FP8 ends at 448.


class Terms(NamedTuple):
    """Rows as `(high + low * LOW_WEIGHT) * scales`."""

    high: Array  # FP8 [..., rows, inputs]
    low: Array
    scales: Array  # float32[..., rows], powers of two


def split(rows: Array) -> Terms:
    rows = rows.astype(jnp.float32)
    exponents = lax.bitcast_convert_type(jnp.abs(rows).max(axis=-1), jnp.int32) >> 23
    scales = lax.bitcast_convert_type(jnp.maximum(exponents - _PEAK_EXPONENT, 1) << 23, jnp.float32)
    scaled = rows / scales[..., None]
    # XLA may drop a conversion to FP8 and back, as excess precision, but not this rounding.
    high = lax.reduce_precision(scaled, exponent_bits=8, mantissa_bits=3)
    return Terms(high.astype(FP8), ((scaled - high) / LOW_WEIGHT).astype(FP8), scales)
