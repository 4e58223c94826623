"""Logprobs of a token and of the likeliest ones.

A row's results are packed into int32s, floats by their bits, to cross to the host in one transfer:

    token id | rank | k likeliest ids | logprob | their k logprobs
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.ops.interface import ChoiceOps
from jaxserve.requests.outputs import Scores


@jax.named_scope("logprobs")
def pack_scores(ops: ChoiceOps, logits: Array, token_ids: Array, k: int, is_wanted: Array) -> Array:
    """A row that isn't wanted has its token id, and anything after that."""
    summary = ops.summarize(logits, token_ids, k, is_wanted)
    rank, chosen = 1 + summary.num_higher[:, None], summary.chosen[:, None]
    logprobs = jnp.hstack([chosen, summary.top_logits]) - summary.log_normalizer[:, None]
    return jnp.hstack([token_ids[:, None], rank, summary.top_ids, logprobs.view(jnp.int32)])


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
