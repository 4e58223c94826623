"""XLA's own order of adding, and so its rounding, may depend on the size of the batch."""

import jax.numpy as jnp
from jax import Array


def sum_in_order(x: Array) -> Array:
    """Over the second axis, by halves."""
    while x.shape[1] > 1:
        x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), *[(0, 0)] * (x.ndim - 2)])
        first, second = jnp.split(x, 2, axis=1)
        x = first + second
    return x[:, 0]
