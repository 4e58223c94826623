"""Attention in which the tokens of an image all see each other.

The batch attends causally, as ever. The images' queries then attend again, each image as a request
of its own that ends where the image does and is not causal. So no kernel knows of spans.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxserve.ops.interface import AttentionOps, AttentionOptions, LayerKV, RaggedBatch
from jaxserve.runner.batch import Batch


class Spans(NamedTuple):
    """A batch's runs of image tokens. All are int32, for T tokens with at most N runs."""

    tokens: Array  # [T]: their places in the batch, and then T
    owners: Array  # [N]
    kv_lens: Array  # [N]
    query_starts: Array  # [N + 1]

    @staticmethod
    def of(batch: Batch[Array], positions: Array, length: int) -> "Spans":
        """Each is `length` tokens long, and whole."""
        is_image, size = batch.image_rows >= 0, len(positions)
        (tokens,) = jnp.nonzero(is_image, size=size, fill_value=size)
        lasts = tokens[length - 1 :: length]
        starts = jnp.minimum(jnp.arange(len(lasts) + 1) * length, is_image.sum())
        kv_lens = jnp.where(lasts < size, positions[lasts] + 1, 0)
        return Spans(tokens, batch.owners[lasts], kv_lens, starts)

    def attend_again(
        self,
        ops: AttentionOps,
        attended: Array,
        queries: Array,
        kv: LayerKV,
        page_table: Array,
        options: AttentionOptions,
    ) -> Array:
        batch = RaggedBatch(page_table[self.owners], self.kv_lens, self.query_starts)
        again = ops.attend(queries[self.tokens], kv, batch, options._replace(causal=False))
        return attended.at[self.tokens].set(again, mode="drop")
