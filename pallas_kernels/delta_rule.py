"""One head's gated recurrence, a token or a chunk at a time. It is plain JAX that Triton lowers.

    M = exp(log_decay) * M + outer(key, u),   output = query @ M

where u is `rate * value`, or under the delta rule `rate * (value - key @ decayed M)`.
Shapes: M is `[K, V]`, and a chunk has C tokens. All arrays are float32.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Tokens(NamedTuple):
    """One, or a chunk along a first axis. A token of all zeros changes nothing."""

    query: Array  # [K]
    key: Array  # [K]
    value: Array  # [V]
    log_decay: Array
    rate: Array


def token_step(matrix: Array, token: Tokens, is_delta: bool) -> tuple[Array, Array]:
    """The new matrix, and the output."""
    matrix, key, value = matrix * jnp.exp(token.log_decay), token.key[:, None], token.value
    if is_delta:
        value -= (key * matrix).sum(axis=0)
    matrix += key * (token.rate * value)[None, :]
    return matrix, (token.query[:, None] * matrix).sum(axis=0)


def chunk_step(
    matrix: Array, chunk: Tokens, is_delta: bool, precision: lax.Precision | None = None
) -> tuple[Array, Array]:
    """The same for a power of 2 of tokens, in a few matrix products."""
    dot, size = partial(jnp.dot, precision=precision), len(chunk.rate)
    row, column = jnp.arange(size)[:, None], jnp.arange(size)[None, :]
    so_far = jnp.where(column <= row, chunk.log_decay[None, :], 0).sum(axis=1)
    # What is left at token i of token j's write.
    left = jnp.exp(jnp.where(column <= row, so_far[:, None] - so_far[None, :], -jnp.inf))
    of_matrix, rate, written = jnp.exp(so_far)[:, None], chunk.rate[:, None], chunk.value
    if is_delta:
        # Each token's write depends on the earlier ones': a triangular system.
        overlap = jnp.where(column < row, rate * left * dot(chunk.key, chunk.key.T), 0)
        wanted = rate * (written - of_matrix * dot(chunk.key, matrix))
        written = dot(_inverse_of_one_plus(overlap, precision), wanted)
    else:
        written *= rate
    output = of_matrix * dot(chunk.query, matrix) + dot(
        left * dot(chunk.query, chunk.key.T), written
    )
    total = chunk.log_decay.sum()
    lasting = chunk.key * jnp.exp(total - so_far)[:, None]
    return matrix * jnp.exp(total) + dot(lasting.T, written), output


def _inverse_of_one_plus(lower: Array, precision: lax.Precision | None) -> Array:
    """For a strictly lower triangle, by blocks that double. A power series would lose all its
    digits when keys repeat."""
    dot, size = partial(jnp.dot, precision=precision), len(lower)
    row, column = jnp.arange(size)[:, None], jnp.arange(size)[None, :]

    def corners(half: int) -> Array:
        """The lower left quarter of each block on the diagonal."""
        return jnp.where(((row ^ column) >= half) & ((row ^ column) < 2 * half), lower, 0)

    inverse = jnp.where(row == column, 1, -corners(1))
    for level in range(1, size.bit_length() - 1):
        inverse -= dot(dot(inverse, corners(2**level)), inverse)
    return inverse
