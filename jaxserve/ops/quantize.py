"""Rounding to one byte a value. Every backend stores what these give."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

FP8 = jnp.float8_e4m3fn
_FP8_LARGEST = 448


def kv_dtype(setting: str) -> np.dtype | None:
    """What the `kv_cache_dtype` setting stores, or None for the model's own type."""
    return None if setting == "auto" else np.dtype(FP8 if setting.startswith("fp8") else np.int8)


def row_peaks(x: Array, across: str | None) -> Array:
    """Each row's largest magnitude. Rows split `across` an axis of the mesh get the whole's."""
    peaks = jnp.abs(x).max(axis=-1)
    return jnp.maximum(peaks, lax.pmax(peaks, across)) if across else peaks


def to_int8(x: Array, across: str | None = None) -> tuple[Array, Array]:
    """Codes, and a float32 scale for each vector along the last axis. A NaN goes to the scale."""
    x = x.astype(jnp.float32)
    scales = row_peaks(x, across) / 127
    codes = jnp.round(x / jnp.where(scales > 0, scales, 1)[..., None])
    return codes.astype(jnp.int8), scales


def to_fp8(x: Array) -> Array:
    """The format has no infinity, and would overflow to NaN."""
    return jnp.clip(x, -_FP8_LARGEST, _FP8_LARGEST).astype(FP8)
