"""Quantised pages as the Triton kernel reads them: two codes in each 16-bit word.

Pallas addresses an array of up to 4 GiB with signed 32-bit offsets, counted in elements. Those of
single bytes would wrap in a pool of over 2 GiB.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def as_pairs(codes: Array) -> Array:
    """`[N, D]` bytes as int16 `[N, D / 2]`, which XLA does without a copy."""
    return lax.bitcast_convert_type(codes.reshape(len(codes), -1, 2), jnp.int16)


def widen_pairs(pairs: Array, dtype: DTypeLike) -> Array:
    """In a kernel, the bfloat16 `[N, D]` that exactly equals the codes, which are of `dtype`."""
    codes = jnp.stack([(pairs << 8) >> 8, pairs >> 8], axis=-1).reshape(len(pairs), -1)
    return (codes if dtype == jnp.int8 else _decode_fp8(codes)).astype(jnp.bfloat16)


def _decode_fp8(codes: Array) -> Array:
    """By hand, since Ampere can't convert fp8. `codes` are sign-extended to int16.

    Moved into a float16's fields, the bits mean the same but for an exponent bias that is 8 more.
    """
    magnitude = codes & 0x7F
    half = lax.bitcast_convert_type((codes & -0x8000) | (magnitude << 7), jnp.float16)
    return jnp.where(magnitude == 0x7F, jnp.nan, half.astype(jnp.float32) * 2**8)
