"""The one program of a pooling model: whole inputs end to end, and a vector for each."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.config import Limits
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Place
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.backend import Backend
from jaxserve.ops.interface import PageShape, RaggedBatch
from jaxserve.pooling.description import PoolingModel
from jaxserve.pooling.encoder import Encoder
from jaxserve.pooling.loading import Weights
from jaxserve.runner.forward import PagedAttend


class Inputs(NamedTuple):
    """int32. Padding comes last, and has no length."""

    token_ids: Any  # [T]
    lengths: Any  # [S]; this and the next two, which are as in `Segments`
    seconds: Any
    pooled_from: Any


def forward(
    model: PoolingModel, backend: Backend, limits: Limits, weights: Weights, inputs: Inputs
) -> Array:
    """float32 `[S, width]`, before any activation."""
    token_ids, lengths = inputs.token_ids, inputs.lengths
    size, rows, block = len(token_ids), len(lengths), limits.block_size
    starts = jnp.pad(jnp.cumsum(lengths), (1, 0))
    indices, live = jnp.arange(size), starts[-1]
    is_live = indices < live
    owners = jnp.minimum((indices[:, None] >= starts[None, 1:]).sum(axis=1), rows - 1)
    positions = jnp.where(is_live, indices - starts[owners], 0)

    pages, num_pages = -(-lengths // block), limits.blocks_for(size) + rows
    first_pages = jnp.cumsum(pages) - pages
    columns = jnp.arange(limits.blocks_for(min(size, limits.max_model_len)))
    table = jnp.minimum(first_pages[:, None] + columns[None], num_pages - 1)
    slots = jnp.where(is_live, first_pages[owners] * block + positions, -1)
    # The pages last for one step, and each layer writes over them.
    batch = RaggedBatch(table, lengths, starts)
    attend = PagedAttend(backend.attention, batch, slots, causal=model.offer.is_decoder)
    page = PageShape(block, model.attention[0].kv_heads, model.attention[0].head_dim)
    kv = backend.attention.allocate(num_pages, page, backend.dtype)

    body, context = weights.body, ForwardContext(attend, positions, live)
    if isinstance(body, Encoder):
        hidden = body(token_ids, positions >= inputs.seconds[owners], kv, context)
    else:
        assert isinstance(model.spec, ModelSpec)
        if short_context := model.spec.rope.short_context:
            context = context._replace(is_long=lengths[owners] > short_context)
        decoded = body(token_ids, [kv], context, [Place(0, attend)] * len(body.blocks))
        hidden = body.ends.norm(decoded.hidden, live).astype(jnp.float32)

    groups = jnp.where(is_live & (positions >= inputs.pooled_from[owners]), owners, rows)

    def total(x: Array) -> Array:
        return jax.ops.segment_sum(x, groups, rows)

    counts, ranks = (lengths - inputs.pooled_from)[:, None], positions[:, None] + 1.0
    ways = {
        "cls": lambda: hidden[starts[:-1] + inputs.pooled_from],
        "lasttoken": lambda: hidden[starts[1:] - 1],
        "max": lambda: jax.ops.segment_max(hidden, groups, rows),
        "mean": lambda: total(hidden) / counts,
        "mean_sqrt_len_tokens": lambda: total(hidden) / jnp.sqrt(counts),
        "weightedmean": lambda: total(hidden * ranks) / total(ranks),
    }
    pooled = jnp.concatenate([ways[mode]() for mode in model.modes], axis=1)
    for index, (matrix, bias) in enumerate(weights.head):
        pooled = jnp.tanh(pooled) if index else pooled
        pooled = jnp.einsum("si,oi->so", pooled, matrix, precision="highest") + bias[None]
    return pooled
