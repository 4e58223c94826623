"""Gumbel noise as a pure function of (seed, position, token id).

There is no generator state, so a request's draws don't depend on its batch mates or on
preemption, and every backend can compute the same noise inside its kernel.
"""

import jax.numpy as jnp
from jax import Array

_GOLDEN_RATIO = 0x9E3779B9
_BELOW_ONE = 1 - 2.0**-24


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection of uint32 in which every bit moves every other."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise_keys(seeds: Array, positions: Array) -> Array:
    """A key `uint32[R, 2]` for each 64-bit seed `uint32[R, 2]` and position `[R]`."""
    left, right = seeds[:, 0], seeds[:, 1]
    tweak = _mix(positions.astype(jnp.uint32))
    for _ in range(4):  # A Feistel network, so that no two seeds share a key at one position.
        tweak += jnp.uint32(_GOLDEN_RATIO)
        left, right = right, left ^ _mix(right + tweak)
    return jnp.stack([left, right], axis=1)


def uniform_bits(keys: Array, count: int) -> Array:
    """Random words `uint32[R, count]`."""
    counter = jnp.arange(count, dtype=jnp.uint32)[None]
    return _mix(_mix(counter + keys[:, :1]) ^ keys[:, 1:])


def gumbel(keys: Array, vocab_size: int) -> Array:
    """Standard Gumbel noise `float32[R, V]`."""
    bits = uniform_bits(keys, vocab_size)
    # Large noise comes from small `uniform`, where float32 keeps all the bits. Rare tokens need it.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    return -jnp.log(-jnp.log1p(-uniform))
