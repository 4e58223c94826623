"""Grammars and bad words, as a bit for each token that may be drawn."""

import jax.numpy as jnp
from jax import Array


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 8)


def apply_masks(adjusted: Array, logits: Array, masks: Array, is_constrained: Array) -> Array:
    """Where a mask and the other options leave no token between them, the mask alone decides."""
    bits = jnp.unpackbits(masks, axis=1, count=logits.shape[1], bitorder="little")
    is_allowed = (bits > 0) | ~is_constrained[:, None]
    has_choice = (is_allowed & (adjusted > -jnp.inf)).any(axis=1, keepdims=True)
    return jnp.where(is_allowed, jnp.where(has_choice, adjusted, logits), -jnp.inf)
