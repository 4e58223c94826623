"""What layers know of the batch that passes through them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from jax import Array

from jaxserve.ops.interface import LayerKV, LowRank
from jaxserve.ops.rotary import Rotary


class Attend(Protocol):
    """A pytree that adds keys and values to a layer's KV, and attends the queries to it.

    All are `[T, heads, D]`. It first applies `rotary` to the queries and the keys.
    """

    def __call__(
        self,
        kv: LayerKV,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        rotary: Rotary,
        scale: float,
        window: int | None,
    ) -> tuple[Array, LayerKV]: ...


class ForwardContext(NamedTuple):
    attend: Attend
    positions: Array  # int32[T]
    live: Array  # int32: how many of the tokens are not padding
    lora: Mapping[str, LowRank] | None = None
    """What adapters add in this block, by `Linear.name`."""
