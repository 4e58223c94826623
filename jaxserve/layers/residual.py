"""The residual stream, and how a sublayer joins it.

Each backend hides the addition somewhere else: the CPU's in the sublayer's last product, and a
GPU's in the next norm. So a sublayer gives an `Update`, and the stream may carry one unadded.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

AXIS = "model"
"""The mesh's axis, over which a model is split."""


class Residual(NamedTuple):
    stream: Array  # float32[T, H]
    pending: Array | None = None  # [T, H]

    def total(self) -> Array:
        if self.pending is None:
            return self.stream
        return self.stream + self.pending.astype(self.stream.dtype)


class Update(NamedTuple):
    """A sublayer's output, whose last product is yet to be computed."""

    add_share: Callable[[Array], Array]
    """Adds this device's share of it to a float32 `[T, H]`."""
    shape: tuple[int, int]
    dtype: jnp.dtype
    """That of its products."""
    num_shards: int
    scope: str
    """Its name in profiles."""

    def plus(self, other: "Update") -> "Update":
        """Their shares are added on each device, so the two take one exchange."""
        return self._replace(add_share=lambda stream: other.add_share(self.add_share(stream)))

    def with_bias(self, bias: Array) -> "Update":
        """For a `[T, H]` or a `[1, H]` that every device has whole."""
        share = bias.astype(jnp.float32) / self.num_shards
        return self._replace(add_share=lambda stream: self.add_share(stream) + share)

    def added_to(self, stream: Array) -> Residual:
        if self.num_shards == 1 and self.dtype == jnp.float32:
            with jax.named_scope(self.scope):
                return Residual(self.add_share(stream))
        return Residual(stream, self.alone())

    def alone(self) -> Array:
        """`[T, H]`, with every device's share in it."""
        with jax.named_scope(self.scope):
            share = self.add_share(jnp.zeros(self.shape, jnp.float32)).astype(self.dtype)
            return lax.psum(share, AXIS) if self.num_shards > 1 else share
