"""A mixture of experts whose cost follows the routed tokens, however many experts there are."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxserve.ops.interface import Routing


class Routes(NamedTuple):
    """The tokens, sorted by expert into tiles of equal height. A tile has one expert."""

    tokens: Array  # int32[tiles, height]; a tile's spare rows repeat token 0
    experts: Array  # int32[tiles]
    num_tiles: Array  # how many are in use; they come first
    places: Array  # int32[T, top_k]: where in the flattened tiles each token stands
    weights: Array  # float32[T, top_k]

    def combine(self, results: Array) -> Array:
        """From the experts' `[tiles, height, N]` to each token's weighted sum."""
        own = results.reshape(-1, results.shape[-1])[self.places].astype(jnp.float32)
        return (own * self.weights[..., None]).sum(axis=1)


def sort_into_tiles(routing: Routing, num_experts: int, live: Array, height: int) -> Routes:
    chosen, weights = routing
    num_tokens, top_k = chosen.shape
    is_live = (jnp.arange(num_tokens) < live)[:, None]
    is_chosen = (chosen[..., None] == jnp.arange(num_experts)[None, None]).any(axis=1) & is_live
    ranks = jnp.cumsum(is_chosen, axis=0, dtype=jnp.int32)
    counts = -(-ranks[-1] // height)
    ends = jnp.cumsum(counts)
    num_routed = num_tokens * top_k
    capacity = min(num_routed, (num_routed + num_experts * (height - 1)) // height)
    places = (ends - counts)[chosen] * height + jnp.take_along_axis(ranks, chosen, axis=1) - 1
    owners = jnp.broadcast_to(jnp.arange(num_tokens, dtype=jnp.int32)[:, None], places.shape)
    targets = jnp.where(is_live, places, capacity * height)
    tokens = jnp.zeros(capacity * height, jnp.int32).at[targets].set(owners, mode="drop")
    experts = (jnp.arange(capacity)[:, None] >= ends[None, :-1]).sum(axis=1, dtype=jnp.int32)
    return Routes(tokens.reshape(capacity, height), experts, ends[-1], places, weights)
