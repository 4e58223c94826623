"""RoPE, as something that a backend may fuse with its writes to the KV pool."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax
from jax import Array

if TYPE_CHECKING:
    from jaxserve.ops.interface import AttentionOps, DenseOps, LayerKV


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotary:
    """Rotates the heads of a batch's tokens by their positions."""

    ops: "DenseOps" = field(metadata={"static": True})
    cos: Array  # float32[T, pairs]
    sin: Array
    live: Array

    @jax.named_scope("rope")
    def __call__(self, heads: Array) -> Array:
        return self.ops.rotate(heads, self.cos, self.sin, self.live)


def rotate_then_write(
    ops: "AttentionOps",
    kv: "LayerKV",
    queries: Array,
    keys: Array,
    values: Array,
    rotary: Rotary | None,
    slots: Array,
) -> tuple[Array, "LayerKV"]:
    """`AttentionOps.rotate_and_write`, for a backend that has no kernel for both."""
    if rotary:
        queries, keys = rotary(queries), rotary(keys)
    with jax.named_scope("write_kv"):
        return queries, ops.write_kv(kv, keys, values, slots)
