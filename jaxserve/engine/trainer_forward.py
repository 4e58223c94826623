"""The forward pass as a trainer needs it: whole sequences, no KV cache, and differentiable."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.engine.trainer_decoder import trainer_decoder
from jaxserve.errors import RequestError
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Decoded
from jaxserve.layers.dense_attention import DenseAttend
from jaxserve.layers.embedding import EmbeddingAndHead
from jaxserve.layers.recurrence import DenseRecur
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.formats import FLOATS
from jaxserve.utils.checks import brief, is_number
from jaxserve.weights.params import Flat, check_adapter, check_params

_LOGITS_AT_ONCE = 256  # In tokens.


class Forward(NamedTuple):
    logits: Array  # float32[batch, length, vocabulary]
    hidden_states: dict[int, Array]
    """float32 `[batch, length, width]`, under each number that was asked for."""


class _Batch(NamedTuple):
    """Each is `[rows, length]`."""

    token_ids: Array
    is_text: Array
    segments: Array

    @property
    def continues(self) -> Array:
        """Whether a token is in the same sequence as the one before it. Padding never is."""
        is_text, segments = self.is_text, self.segments
        continues = is_text[:, 1:] & is_text[:, :-1] & (segments[:, 1:] == segments[:, :-1])
        return jnp.pad(continues, ((0, 0), (1, 0)))

    def without_gaps(self) -> tuple["_Batch", Array]:
        """With the padding that follows any text moved to the end, and where each token went."""
        order = jnp.argsort(~self.is_text & (self.is_text.cumsum(axis=1) > 0), axis=1, stable=True)
        return _Batch._make(_take(own, order) for own in self), jnp.argsort(order, axis=1)


def _take(array: Array, places: Array) -> Array:
    return jax.vmap(lambda row, own: row[own])(array, places)


def token_logprobs(
    spec: ModelSpec,
    params: Any,
    token_ids: Any,
    attention_mask: Any = None,
    temperature: Any = 1.0,
    adapter: Any = None,
    segment_ids: Any = None,
) -> Array:
    is_array = getattr(temperature, "shape", None) == () and not is_number(temperature)
    if not (is_array or (is_number(temperature) and 0 < temperature < math.inf)):
        raise RequestError("temperature", f"must be a positive number, not {brief(temperature)}")
    batch = _read_batch(spec, token_ids, attention_mask, segment_ids)
    operands = check_params(params, spec), _read_adapter(adapter, spec), temperature
    return _by_rows(partial(_logprobs, _in_floats(spec)), batch, *operands)


def forward(
    spec: ModelSpec, params: Any, token_ids: Any, attention_mask: Any, layers: Iterable[int]
) -> Forward:
    known = range(-spec.num_layers - 1, spec.num_layers + 1)
    chosen = list(layers) if isinstance(layers, Iterable) else None
    if chosen is None or not all(number in known for number in chosen):
        expected = f"a list of numbers from {known[0]} to {known[-1]}"
        raise RequestError("layers", f"must be {expected}, not {brief(layers)}")
    batch = _read_batch(spec, token_ids, attention_mask, None)
    compute = partial(_forward, _in_floats(spec), tuple(map(int, chosen)))
    return _by_rows(compute, batch, check_params(params, spec))


def _in_floats(spec: ModelSpec) -> ModelSpec:
    return replace(spec, weight_format=FLOATS, num_shards=1)


def _by_rows(compute: Callable[..., Any], batch: _Batch, *others: Any) -> Any:
    """On a mesh, the result is split as the rows of the batch are."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves((batch, others))]
    if mesh := next((own.mesh for own in shardings if own.mesh.explicit_axes), None):
        # The decoder names no shardings, so XLA chooses them.
        with jax.sharding.use_abstract_mesh(mesh):
            by_rows = jax.P(shardings[0].spec[0])
            return jax.sharding.auto_axes(compute, out_sharding=by_rows)(batch, *others)
    return compute(batch, *others)


def _read_batch(spec: ModelSpec, token_ids: Any, attention_mask: Any, segment_ids: Any) -> _Batch:
    token_ids = jnp.asarray(token_ids)
    is_integer = jnp.issubdtype(token_ids.dtype, jnp.integer)
    if token_ids.ndim != 2 or token_ids.size == 0 or not is_integer:
        given = f"{token_ids.dtype} {token_ids.shape}"
        raise RequestError("token_ids", f"must be integers of shape [batch, length], not {given}")
    is_long = token_ids.shape[1] > (spec.rope.short_context or math.inf)
    if is_long and attention_mask is None and segment_ids is None:
        reason = "LongRoPE depends on each row's own length"
        raise RequestError(
            "attention_mask", f"is needed past {spec.rope.short_context} tokens: {reason}"
        )

    def beside_ids(field: str, given: Any) -> Array:
        array = jnp.ones_like(token_ids) if given is None else jnp.asarray(given)
        if array.shape != token_ids.shape:
            raise RequestError(field, f"must have shape {token_ids.shape}, not {array.shape}")
        return array

    is_text = beside_ids("attention_mask", attention_mask) != 0
    return _Batch(token_ids, is_text, beside_ids("segment_ids", segment_ids))


def _read_adapter(adapter: Any, spec: ModelSpec) -> Flat:
    """A pair of factors, by the name of each matrix that it changes."""
    if adapter is None:
        return {}
    pairs = check_adapter("adapter", adapter, spec, max_rank=sys.maxsize)
    if alone := [target.matrix for target in pairs if target.expert >= 0]:
        raise RequestError("adapter", f"must stack the experts of {alone[0]} along a first axis")
    return {target.matrix: pair for target, pair in pairs.items()}


@partial(jax.jit, static_argnums=0)
def _logprobs(
    spec: ModelSpec, batch: _Batch, params: Flat, adapter: Flat, temperature: Array
) -> Array:
    batch, places = batch.without_gaps()
    ends, decoded = _decode(spec, batch, params, adapter)

    @jax.checkpoint  # Or a gradient would keep every token's logits.
    def logprob(hidden: Array, target: Array) -> Array:
        logits = ends.head(hidden[None], jnp.int32(1))[0] / temperature
        return jnp.take(logits, target, mode="clip") - jax.nn.logsumexp(logits)

    by_token = decoded.hidden, jnp.roll(batch.token_ids, -1, axis=1).ravel()
    logprobs = lax.map(lambda own: logprob(*own), by_token, batch_size=_LOGITS_AT_ONCE)
    by_target = jnp.roll(logprobs.reshape(places.shape), 1, axis=1)
    return _take(jnp.where(batch.continues, by_target, 0), places)[:, 1:]


@partial(jax.jit, static_argnums=(0, 1))
def _forward(spec: ModelSpec, layers: tuple[int, ...], batch: _Batch, params: Flat) -> Forward:
    batch, places = batch.without_gaps()
    ends, decoded = _decode(spec, batch, params, {})

    def put_back(flat: Array) -> Array:
        return _take(flat.reshape(*places.shape, -1), places).reshape(flat.shape)

    normed = put_back(ends.norm(decoded.hidden, live := jnp.int32(places.size)))
    states = [*map(put_back, decoded.layer_inputs[:-1]), normed.astype(jnp.float32)]
    flat = Forward(ends.logits(normed, live), {number: states[number] for number in layers})
    return jax.tree.map(lambda array: array.reshape(*places.shape, -1), flat)


def _decode(
    spec: ModelSpec, batch: _Batch, params: Flat, adapter: Flat
) -> tuple[EmbeddingAndHead, Decoded]:
    length = batch.token_ids.shape[1]
    index = jnp.arange(length)[None]
    firsts = lax.cummax(jnp.where(batch.continues, 0, index), axis=1)
    is_last = ~jnp.roll(batch.continues, -1, axis=1)
    lasts = lax.cummin(jnp.where(is_last, index, length), axis=1, reverse=True)
    positions = index - firsts
    context = ForwardContext(
        DenseAttend(positions, batch.is_text),
        positions.ravel(),
        jnp.int32(positions.size),
        recur=DenseRecur(positions),
        is_long=(lasts - firsts >= (spec.rope.short_context or length)).ravel(),
    )
    decoder = trainer_decoder(spec, params, adapter)
    token_ids = jnp.where(batch.is_text, batch.token_ids, 0).ravel()
    return decoder.ends, decoder(token_ids, [None] * spec.num_layers, context)
