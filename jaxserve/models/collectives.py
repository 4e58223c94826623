"""Every exchange between the devices that share a model. On one device there is none."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.models.residual import Residual
from jaxserve.models.sharding import AXIS
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import DenseOps, PackedWeight


def add_shares(
    num_shards: int, ops: DenseOps, weight: PackedWeight, stream: Array, add: Callable
) -> Residual:
    """`add(stream)` adds this device's share of a product. The result has every device's."""
    if num_shards == 1 and ops.float32_products:
        return Residual(add(stream))
    sent_as = jnp.float32 if ops.float32_products else weight.dtype
    update = add(jnp.zeros_like(stream)).astype(sent_as)
    return Residual(stream, lax.psum(update, AXIS) if num_shards > 1 else update)


def embed(spec: ModelSpec, ops: DenseOps, token_ids: Array, table: PackedWeight) -> Array:
    if spec.num_shards == 1:
        return ops.embed(token_ids, table)
    owners, rows = jnp.divmod(token_ids, spec.share.vocab_size)
    is_own = (owners == lax.axis_index(AXIS))[:, None]
    return lax.psum(jnp.where(is_own, ops.embed(rows, table), 0), AXIS)


def join_logits(spec: ModelSpec, logits: Array) -> Array:
    """Every device gets them all and draws the same tokens, so no token is ever sent."""
    if spec.num_shards == 1:
        return logits
    return lax.all_gather(logits, AXIS, axis=1, tiled=True)[:, : spec.vocab_size]
