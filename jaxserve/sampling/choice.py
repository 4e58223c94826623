"""Temperature, min-p, top-k and top-p, then the draw."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.ops.interface import ChoiceOps, Truncation
from jaxserve.ops.noise import noise_keys
from jaxserve.sampling.settings import Settings


def choose(
    ops: ChoiceOps,
    logits: Array,
    settings: Settings[Array],
    positions: Array,
    drafts: Array,
    live: Array,
) -> tuple[Array, Array]:
    """Each row's token, from its logits, seed and position, and how far drafts agree."""
    cutoff = _cutoff(ops, logits, settings, live)
    with jax.named_scope("draw"):
        keys = noise_keys(settings.seed, positions)
        return ops.verify(logits, settings.temperature, cutoff, keys, drafts, live)


def as_sampled(ops: ChoiceOps, logits: Array, settings: Settings[Array], live: Array) -> Array:
    """Logits of the distribution that `choose` draws from. A greedy row's stay as they are."""
    is_sampled = (settings.temperature > 0)[:, None]
    scaled = (logits - logits.max(axis=1, keepdims=True)) / settings.temperature[:, None]
    survives = logits >= _cutoff(ops, logits, settings, live)[:, None]
    return jnp.where(is_sampled, jnp.where(survives, scaled, -jnp.inf), logits)


@jax.named_scope("cutoff")
def _cutoff(ops: ChoiceOps, logits: Array, settings: Settings[Array], live: Array) -> Array:
    limits = Truncation(settings.min_p, settings.top_k, settings.top_p)
    return ops.cutoff(logits, settings.temperature, limits, live)
