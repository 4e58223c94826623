"""The decoder as a trainer needs it: whole sequences, no KV cache, and differentiable."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.errors import RequestError
from jaxserve.layers.attention import DenseAttend
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.recurrence import DenseRecur
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.formats import FLOATS
from jaxserve.ops.xla import XlaDense
from jaxserve.weights.layout import whole
from jaxserve.weights.params import Flat, check_params


def token_logprobs(spec: ModelSpec, params: Any, token_ids: Any, attention_mask: Any) -> Array:
    token_ids = jnp.asarray(token_ids)
    if (
        token_ids.ndim != 2
        or token_ids.size == 0
        or not jnp.issubdtype(token_ids.dtype, jnp.integer)
    ):
        given = f"{token_ids.dtype} {token_ids.shape}"
        raise RequestError("token_ids", f"must be integers of shape [batch, length], not {given}")
    is_text = _read_mask(spec, attention_mask, token_ids)
    flat = check_params(params, spec)
    compute = partial(_logprobs, replace(spec, weight_format=FLOATS, num_shards=1))
    shardings = [jax.typeof(a).sharding for a in (token_ids, *jax.tree.leaves(flat))]
    if mesh := next((s.mesh for s in shardings if s.mesh.explicit_axes), None):
        # The decoder names no shardings, so XLA chooses them.
        by_rows = jax.P(shardings[0].spec[0])
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(compute, out_sharding=by_rows)(flat, token_ids, is_text)
    return compute(flat, token_ids, is_text)


def _read_mask(spec: ModelSpec, attention_mask: Any, token_ids: Array) -> Array:
    if attention_mask is None:
        if token_ids.shape[1] > (spec.rope.short_context or math.inf):
            reason = "LongRoPE depends on each row's own length"
            raise RequestError(
                "attention_mask", f"is needed past {spec.rope.short_context} tokens: {reason}"
            )
        return jnp.ones_like(token_ids, bool)
    if (mask := jnp.asarray(attention_mask)).shape != token_ids.shape:
        raise RequestError("attention_mask", f"must have shape {token_ids.shape}, not {mask.shape}")
    return mask != 0


@partial(jax.jit, static_argnums=0)
def _logprobs(spec: ModelSpec, flat: Flat, token_ids: Array, is_text: Array) -> Array:
    inputs, targets = token_ids[:, :-1], token_ids[:, 1:]
    if not (size := inputs.size):
        return jnp.zeros(targets.shape, jnp.float32)
    decoder, live = spec.load(XlaDense(), lambda name: whole(flat[name])), jnp.int32(size)
    # Each token of padding is a sequence of its own, and a text starts after the last of them.
    index = jnp.arange(inputs.shape[1])[None]
    starts = lax.cummax(jnp.where(is_text[:, :-1], 0, index + 1), axis=1)
    positions = jnp.maximum(index - starts, 0)
    is_long = is_text.sum(axis=1) > (spec.rope.short_context or math.inf)
    context = ForwardContext(
        DenseAttend(positions),
        positions.ravel(),
        live,
        recur=DenseRecur(positions),
        is_long=is_long.repeat(inputs.shape[1]),
    )
    inputs = jnp.where(is_text[:, :-1], inputs, 0)
    logits = decoder.ends.head(
        decoder(inputs.ravel(), [None] * spec.num_layers, context).hidden, live
    )
    chosen = jnp.take_along_axis(logits, targets.reshape(-1, 1), axis=1, mode="clip")
    logprobs = (chosen[:, 0] - jax.nn.logsumexp(logits, axis=1)).reshape(targets.shape)
    return jnp.where(is_text[:, :-1] & is_text[:, 1:], logprobs, 0)
