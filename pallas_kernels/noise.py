"""Gumbel noise hashed from a key and a token id, as `jax.random` doesn't lower in a kernel."""

import jax.numpy as jnp
import numpy as np
from jax import Array

_BELOW_ONE = 1 - 2.0**-24


def gumbel(key: tuple[Array, Array], token_ids: Array) -> Array:
    """Seeded text is the same on every backend only while this equals `jaxserve.ops.noise`."""
    bits = _mix(_mix(token_ids.astype(jnp.uint32) + key[0]) ^ key[1])
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    return -jnp.log(-jnp.log1p(-uniform))


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
