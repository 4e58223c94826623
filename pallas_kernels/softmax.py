"""The running softmax of flash attention, in base 2."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

NO_SCORE = -1e30
"""The peak of a row that has seen no key. With -inf, its weights would be NaN instead of 0."""


class Softmax(NamedTuple):
    peak: Array  # each row's greatest scaled score so far
    total: Array  # each row's sum of 2 ** (scaled score - peak)

    def with_sinks(self, sinks: Array, is_counted: Array) -> "Softmax":
        """From the empty state. Of a row's pieces, the one with its own key counts its sink."""
        return Softmax(
            jnp.where(is_counted, sinks, self.peak), jnp.where(is_counted, 1, self.total)
        )

    def absorb(self, scores: Array, log2_scale: float) -> tuple["Softmax", Array, Array]:
        """The new state, the weights of `scores`, and the factor by which older weights shrink."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * log2_scale)
        decay = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * log2_scale - along_rows(peak, scores))
        return Softmax(peak, self.total * decay + weights.sum(axis=1)), weights, decay

    def normalize(self, weighted: Array) -> Array:
        return weighted * along_rows(1 / self._nonzero_total(), weighted)

    def log2_normalizer(self) -> Array:
        return self.peak + jnp.log2(self._nonzero_total())

    def _nonzero_total(self) -> Array:
        # One piece of a split may show a row no key at all.
        return jnp.maximum(self.total, 1e-30)


def along_rows(per_row: Array, matrix: Array) -> Array:
    """`per_row[:, None]`, in the one form that Mosaic lowers."""
    return lax.broadcast_in_dim(per_row, matrix.shape, (0,))
