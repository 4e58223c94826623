"""Logprobs of a token and of the likeliest ones.

A row's results are packed into int32s, floats by their bits, to cross to the host in one transfer:

    token id | rank | k likeliest ids | logprob | their k logprobs
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.ops.interface import ChoiceOps


class Scores(NamedTuple):
    """One position's logprobs, on the host."""

    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    hidden_state: np.ndarray | None = None


@jax.named_scope("logprobs")
def pack_scores(ops: ChoiceOps, logits: Array, token_ids: Array, k: int, live: Array) -> Array:
    chosen = jnp.take_along_axis(logits, token_ids[:, None], axis=1, mode="clip")
    rank = 1 + (logits > chosen).sum(axis=1, keepdims=True, dtype=jnp.int32)
    top_logits, top_ids = lax.top_k(logits, k)
    logprobs = jnp.hstack([chosen, top_logits]) - ops.log_normalizer(logits, live)[:, None]
    return jnp.hstack([token_ids[:, None], rank, top_ids, logprobs.view(jnp.int32)])


def pack_without_scores(token_ids: Array, k: int) -> Array:
    return jnp.pad(token_ids[:, None], ((0, 0), (0, 2 + 2 * k)))


def unpack_scores(packed: np.ndarray, num_top: int) -> list[Scores]:
    split = (packed.shape[1] + 1) // 2
    integers = packed[:, : 2 + num_top].tolist()
    floats = packed.view(np.float32)[:, split : split + 1 + num_top].tolist()
    return [
        Scores(token_id, logprob, rank, top_ids, top_logprobs)
        for (token_id, rank, *top_ids), (logprob, *top_logprobs) in zip(
            integers, floats, strict=True
        )
    ]
