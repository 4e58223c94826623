"""Token choice in plain XLA, with no sort of the vocabulary."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.acceptance import accepted_lengths
from jaxserve.ops.interface import Summary, Truncation
from jaxserve.ops.noise import gumbel
from jaxserve.ops.xla.top_tokens import rank_tokens, span_peaks, top_tokens

_BITS_PER_PASS = 2
_SIGN = 0x80000000


@dataclass(frozen=True)
class XlaChoice:
    name: str = "xla"

    def cutoff(self, logits: Array, temperature: Array, limits: Truncation, live: Array) -> Array:
        is_live = jnp.arange(len(logits)) < live
        is_sampled = is_live & (temperature > 0)
        has_top_k, has_top_p = is_sampled & (limits.top_k > 0), is_sampled & (limits.top_p < 1)
        best = logits.max(axis=1)
        cutoff = jnp.where(is_sampled, best + temperature * jnp.log(limits.min_p), -jnp.inf)

        def top_k(cutoff: Array) -> Array:
            count = jnp.minimum(limits.top_k, logits.shape[1]).astype(jnp.float32)
            kth = _highest_reaching(logits, jnp.ones_like(logits), count)
            return jnp.where(has_top_k, jnp.maximum(cutoff, kth), cutoff)

        def top_p(cutoff: Array) -> Array:
            mass = jnp.exp((logits - best[:, None]) / temperature[:, None])
            mass = jnp.where(logits >= cutoff[:, None], mass, 0)
            # The best token's mass is 1, so asking for at least that always keeps it.
            edge = _highest_reaching(logits, mass, jnp.maximum(limits.top_p * mass.sum(axis=1), 1))
            return jnp.where(has_top_p, jnp.fmax(cutoff, edge), cutoff)

        cutoff = lax.cond(has_top_k.any(), top_k, lambda cutoff: cutoff, cutoff)
        return lax.cond(has_top_p.any(), top_p, lambda cutoff: cutoff, cutoff)

    def draw(
        self, logits: Array, temperature: Array, cutoff: Array, keys: Array, live: Array
    ) -> Array:
        def perturbed() -> Array:
            scores = logits + temperature[:, None] * gumbel(keys, logits.shape[1])
            return _first_argmax(jnp.where(logits >= cutoff[:, None], scores, -jnp.inf))

        is_sampled = (jnp.arange(len(logits)) < live) & (temperature > 0)
        return lax.cond(is_sampled.any(), perturbed, lambda: _first_argmax(logits))

    def verify(
        self,
        logits: Array,
        temperature: Array,
        cutoff: Array,
        keys: Array,
        drafts: Array,
        live: Array,
    ) -> tuple[Array, Array]:
        token_ids = self.draw(logits, temperature, cutoff, keys, live)
        return token_ids, accepted_lengths(token_ids, drafts)

    def summarize(self, logits: Array, token_ids: Array, k: int, is_wanted: Array) -> Summary:
        top = top_tokens(logits, span_peaks(logits), k)
        return Summary(jax.nn.logsumexp(logits, axis=1), *rank_tokens(logits, token_ids), *top)


def _first_argmax(scores: Array) -> Array:
    """Two plain reductions, which vectorise where `argmax` doesn't."""
    last = scores.shape[1] - 1
    is_best = scores == scores.max(axis=1, keepdims=True)
    return jnp.where(is_best, jnp.arange(last + 1, dtype=jnp.int32)[None], last).min(axis=1)


def _highest_reaching(values: Array, weights: Array, target: Array) -> Array:
    """Per row, the highest t such that the values >= t weigh at least `target`.

    Finds t's bits from the top down, in an encoding where integer order is float order.
    """
    codes = _encode(values)

    def refine(index: Array, code: Array) -> Array:
        shift = (32 - _BITS_PER_PASS * (index + 1)).astype(jnp.uint32)
        refined = code
        for digit in range(1, 2**_BITS_PER_PASS):
            candidate = code | (jnp.uint32(digit) << shift)
            weight = jnp.where(codes >= candidate[:, None], weights, 0).sum(axis=1)
            refined = jnp.where(weight >= target, candidate, refined)
        return refined

    start = jnp.zeros(len(values), jnp.uint32)
    return _decode(lax.fori_loop(0, 32 // _BITS_PER_PASS, refine, start))


def _encode(values: Array) -> Array:
    bits = values.view(jnp.uint32)
    return jnp.where(bits >= jnp.uint32(_SIGN), ~bits, bits | jnp.uint32(_SIGN))


def _decode(codes: Array) -> Array:
    bits = jnp.where(codes >= jnp.uint32(_SIGN), codes ^ jnp.uint32(_SIGN), ~codes)
    return bits.view(jnp.float32)
