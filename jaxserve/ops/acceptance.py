"""How far drafts agree with what was drawn."""

import jax.numpy as jnp
from jax import Array, lax

NO_DRAFT = -1


def accepted_lengths(token_ids: Array, drafts: Array) -> Array:
    """For each row, how many rows in a row agree from it on."""
    index = jnp.arange(len(drafts), dtype=jnp.int32)
    return lax.cummin(jnp.where(token_ids == drafts, len(drafts), index), reverse=True) - index
