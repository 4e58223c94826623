"""What layers know of the batch that passes through them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from jax import Array

from jaxserve.ops.interface import AttentionOptions, LayerKV, LowRank
from jaxserve.ops.rotary import Rotary


class Attend(Protocol):
    """A pytree that adds keys and values to a layer's KV, and attends the queries to it.

    All are `[T, heads, D]`. It first applies `rotary` to the queries and the keys. A layer that
    reads another's KV gives no `new`.
    """

    def __call__(
        self,
        kv: LayerKV,
        queries: Array,
        new: Sequence[Array],
        rotary: Rotary | None,
        options: AttentionOptions,
    ) -> tuple[Array, LayerKV]: ...


class ForwardContext(NamedTuple):
    attend: Attend
    positions: Array  # int32[T]
    live: Array  # int32: how many of the tokens are not padding
    lora: Mapping[str, LowRank] | None = None
    """What adapters add in this block, by `Linear.name`."""
    is_long: Array | None = None
    """bool[T]: whether a token's sequence has outgrown `Rope.short_context`."""
    side_input: Array | None = None
    """What the embedding has for this block, beside the residual stream."""
