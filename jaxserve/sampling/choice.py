"""Temperature, min-p, top-k and top-p, then the draw."""

import jax
from jax import Array

from jaxserve.ops.interface import ChoiceOps, Truncation
from jaxserve.ops.noise import noise_keys
from jaxserve.sampling.settings import Settings


def choose(
    ops: ChoiceOps, logits: Array, settings: Settings, positions: Array, drafts: Array, live: Array
) -> tuple[Array, Array]:
    """Each row's token, from its logits, seed and position, and how far drafts agree."""
    with jax.named_scope("cutoff"):
        limits = Truncation(settings.min_p, settings.top_k, settings.top_p)
        cutoff = ops.cutoff(logits, settings.temperature, limits, live)
    with jax.named_scope("draw"):
        keys = noise_keys(settings.seed, positions)
        return ops.verify(logits, settings.temperature, cutoff, keys, drafts, live)
