"""The part of a block through which tokens affect each other."""

from typing import Any

from flax import nnx
from jax import Array

from jaxserve.cache.spec import PagedKV, RecurrentState
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.residual import Update

Cache = PagedKV | RecurrentState


class Mixer(nnx.Module):
    cache: Cache
    """What it keeps between steps."""

    def __call__(self, x: Array, kept: Any, context: ForwardContext) -> tuple[Update, Any]:
        """Its output for `[T, H]`, and what it keeps with those tokens in it."""
        raise NotImplementedError
