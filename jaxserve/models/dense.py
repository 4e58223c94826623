"""The decoder as a trainer needs it: whole sequences, no KV cache, and differentiable."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.errors import RequestError
from jaxserve.models.decoder import Decoder
from jaxserve.models.layout import whole
from jaxserve.models.parameters import Flat, check_params
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.rotary import Rotary
from jaxserve.ops.xla import XlaDense


def token_logprobs(spec: ModelSpec, params: Any, token_ids: Any) -> Array:
    token_ids = jnp.asarray(token_ids)
    if (
        token_ids.ndim != 2
        or token_ids.size == 0
        or not jnp.issubdtype(token_ids.dtype, jnp.integer)
    ):
        given = f"{token_ids.dtype} {token_ids.shape}"
        raise RequestError("token_ids", f"must be integers of shape [batch, length], not {given}")
    flat = check_params(params, spec)
    compute = partial(_logprobs, replace(spec, int8_weights=False, num_shards=1))
    shardings = [jax.typeof(a).sharding for a in (token_ids, *jax.tree.leaves(flat))]
    if mesh := next((s.mesh for s in shardings if s.mesh.explicit_axes), None):
        # The decoder names no shardings, so XLA chooses them.
        by_rows = jax.P(shardings[0].spec[0])
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(compute, out_sharding=by_rows)(flat, token_ids)
    return compute(flat, token_ids)


@partial(jax.jit, static_argnums=0)
def _logprobs(spec: ModelSpec, flat: Flat, token_ids: Array) -> Array:
    inputs, targets = token_ids[:, :-1], token_ids[:, 1:]
    if not (size := inputs.size):
        return jnp.zeros(targets.shape, jnp.float32)
    decoder = Decoder.of(spec, XlaDense(), lambda name: whole(flat[name]))
    length, live = inputs.shape[1], jnp.int32(size)
    positions, no_kv = jnp.arange(size) % length, [None] * spec.num_layers
    hidden = decoder(inputs.ravel(), positions, live, no_kv, _WithinRows(length)).hidden
    logits = decoder.head(hidden, live)
    chosen = jnp.take_along_axis(logits, targets.reshape(-1, 1), axis=1, mode="clip")
    return (chosen[:, 0] - jax.nn.logsumexp(logits, axis=1)).reshape(targets.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _WithinRows:
    """Causal attention over a flat batch of sequences of one length."""

    length: int = field(metadata={"static": True})

    def __call__(
        self,
        kv: None,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        rotary: Rotary,
        scale: float,
        window: int | None,
    ) -> tuple[Array, None]:
        queries, keys = rotary(queries), rotary(keys)
        _, kv_heads, size = keys.shape
        rows = len(queries) // self.length, self.length, kv_heads
        grouped = queries.reshape(*rows, -1, size)
        keys, values = keys.reshape(*rows, size), values.reshape(*rows, size)
        distance = jnp.arange(self.length)[:, None] - jnp.arange(self.length)[None]
        visible = (distance >= 0) & (distance < (window or self.length))
        einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
        scores = scale * einsum("bqhgd,bkhd->bhgqk", grouped, keys)
        weights = jax.nn.softmax(scores, where=visible[None, None, None]).astype(values.dtype)
        return einsum("bhgqk,bkhd->bqhgd", weights, values).reshape(queries.shape), kv
