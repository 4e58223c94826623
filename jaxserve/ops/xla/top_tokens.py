"""Where tokens rank in a row of logits, without the sort that `lax.top_k` is on a GPU."""

import jax.numpy as jnp
from jax import Array, lax

SPAN = 128
"""Consecutive tokens, of which only the highest logit is looked at first."""


def rank_tokens(logits: Array, token_ids: Array) -> tuple[Array, Array]:
    """How many logits of each row exceed its token's, and that logit."""
    chosen = jnp.take_along_axis(logits, token_ids[:, None], axis=1, mode="clip")
    return (logits > chosen).sum(axis=1, dtype=jnp.int32), chosen[:, 0]


def span_peaks(logits: Array) -> Array:
    rows, vocab_size = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab_size % SPAN)), constant_values=-jnp.inf)
    return padded.reshape(rows, -1, SPAN).max(axis=2)


def top_tokens(logits: Array, peaks: Array, k: int) -> tuple[Array, Array]:
    """The `k` highest logits of each row, and their ids. Ties go to the lower id.

    They all lie in the `k` spans with the highest `peaks`.
    """
    rows, vocab_size = logits.shape
    if not 0 < k < peaks.shape[1]:
        top_logits, top_ids = lax.top_k(logits, k)
        return top_logits, top_ids
    spans = jnp.sort(lax.top_k(peaks, k)[1], axis=1)  # In the order of ids, which breaks ties.
    ids = (spans[:, :, None] * SPAN + jnp.arange(SPAN)[None, None]).reshape(rows, -1)
    candidates = jnp.take_along_axis(logits, ids, axis=1, mode="fill", fill_value=-jnp.inf)
    top_logits, places = lax.top_k(candidates, k)
    return top_logits, jnp.minimum(jnp.take_along_axis(ids, places, axis=1), vocab_size - 1)
