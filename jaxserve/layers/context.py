"""What layers know of the batch that passes through them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jax import Array

from jaxserve.ops.interface import AttentionOptions, LayerKV, LowRank, Writes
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


class Recur(Protocol):
    """A pytree that runs a recurrent layer's two steps, as `RecurrenceOps` describes them.

    Each takes the layer's state, which only it looks into, and gives the new one last.
    """

    def convolve(
        self, state: Any, x: Array, taps: Array, bias: Array | None, silu: bool
    ) -> tuple[Array, Any]: ...

    def scan(
        self, state: Any, queries: Array, writes: Writes, is_delta: bool
    ) -> tuple[Array, Any]: ...


class ForwardContext(NamedTuple):
    attend: Attend
    positions: Array  # int32[T]
    live: Array  # int32: how many of the tokens are not padding
    lora: Mapping[str, LowRank] | None = None
    """What adapters add in this block, by `Linear.name`."""
    recur: Recur | None = None
    is_long: Array | None = None
    """bool[T]: whether a token's sequence has outgrown `Rope.short_context`."""
    side_input: Array | None = None
    """What the embedding has for this block, beside the residual stream."""
    coordinates: Array | None = None
    """int32[T, 3]: what RoPE takes in place of `positions`, where images have rows and columns."""
