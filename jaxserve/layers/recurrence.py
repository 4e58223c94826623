"""Mixers whose past is a state of fixed size: the parts that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.cache.spec import RecurrentState
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.linear import Vectors
from jaxserve.layers.mixer import Mixer
from jaxserve.layers.parameter import Loader, Parameter, Weighted
from jaxserve.ops.interface import Writes
from jaxserve.ops.xla.recurrence import CHUNK, by_head, chunk_of_heads, tapped

CHANNELS = -3
"""The axis of a convolution's weight, which is `[channels, 1, taps]`."""
_FORGETS_ALL = -60.0  # A log of decay. With minus infinity, differences of sums would be NaN.


class Taps(Weighted):
    """The weights of convolutions that run side by side, as one `[taps, channels]`."""

    def __init__(self, *weights: Parameter) -> None:
        self.parameters = weights

    def load(self, arrays: list[Array], loader: Loader) -> None:
        self.cuts = tuple(accumulate(len(array) for array in arrays[:-1]))
        self.joined = nnx.Param(jnp.concatenate(arrays)[:, 0].T)

    def arrays(self) -> tuple[Array, ...]:
        return tuple(jnp.split(self.joined[...].T[:, None], self.cuts))


class Convolution(nnx.Module):
    """A short causal one, of each channel on its own.

    Args:
        module: its module on the Hub.
        taps: how many positions it spans.
        silu: whether that follows it.
        has_bias: whether each channel has one.
        **channels: of each of its inputs, by name.
    """

    def __init__(
        self, module: str, taps: int, *, silu: bool, has_bias: bool = False, **channels: int
    ) -> None:
        self.silu, sizes = silu, channels.items()
        self.taps = Taps(
            *(
                Parameter(f"{name}_taps", f"{module}.weight", (size, 1, taps), CHANNELS)
                for name, size in sizes
            )
        )
        biases = (
            Parameter(f"{name}_tap_bias", f"{module}.bias", (size,), -1) for name, size in sizes
        )
        self.biases = nnx.data(Vectors(*biases) if has_bias else None)

    @jax.named_scope("convolution")
    def __call__(
        self, inputs: Sequence[Array], state: Any, context: ForwardContext
    ) -> tuple[list[Array], Any]:
        assert context.recur
        bias = jnp.concatenate(self.biases.arrays()) if self.biases else None
        x, taps = jnp.concatenate(inputs, axis=1), self.taps.joined[...]
        mixed, state = context.recur.convolve(state, x, taps, bias, self.silu)
        return jnp.split(mixed, self.taps.cuts, axis=1), state


class Decay(Vectors):
    """Each head forgets at a rate of its own, over a step whose length the token chooses."""

    def __init__(self, module: str, heads: int) -> None:
        super().__init__(
            Parameter("log_rate", f"{module}.A_log", (heads,), split=-1, is_float32=True),
            Parameter("step_bias", f"{module}.dt_bias", (heads,), split=-1, is_float32=True),
        )

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """The steps' lengths, and the logs of what is left after them: float32 `[T, heads]`."""
        log_rate, bias = self.arrays()
        steps = jax.nn.softplus(x.astype(jnp.float32) + bias[None])
        return steps, -jnp.exp(log_rate)[None] * steps


class Recurrent(Mixer):
    cache: RecurrentState

    @jax.named_scope("recurrence")
    def scan(
        self, queries: Array, writes: Writes, state: Any, context: ForwardContext
    ) -> tuple[Array, Any]:
        """For queries, keys and values that are `[T, heads * size]`, as the result is."""
        assert context.recur
        count, cache = len(queries), self.cache
        queries, keys = (x.reshape(count, -1, cache.key_dim) for x in (queries, writes.keys))
        writes = writes._replace(
            keys=keys, values=writes.values.reshape(count, -1, cache.value_dim)
        )
        read, state = context.recur.scan(state, queries, writes, cache.is_delta)
        return read.reshape(count, -1), state

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        """An upper bound for one token on one device."""
        return 24 * self.cache.on_device(num_shards).channels


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseRecur:
    """A `Recur` for training: differentiable, and stateless. The batch is `DenseAttend`'s."""

    positions: Array  # int32[rows, length]

    def convolve(
        self, state: None, x: Array, taps: Array, bias: Array | None, silu: bool
    ) -> tuple[Array, None]:
        positions = self.positions.reshape(-1, 1)
        lagged = [jnp.where(positions >= lag, jnp.roll(x, lag, 0), 0) for lag in range(len(taps))]
        return tapped(lagged, taps, bias, silu), state

    def scan(
        self, state: None, queries: Array, writes: Writes, is_delta: bool
    ) -> tuple[Array, None]:
        rows, length = self.positions.shape
        log_decays = jnp.where(self.positions.reshape(-1, 1) == 0, _FORGETS_ALL, writes.log_decays)

        def in_chunks(x: Array) -> Array:
            x = x.reshape(rows, length, *x.shape[1:])
            x = jnp.pad(x, [(0, 0), (0, -length % CHUNK), *[(0, 0)] * (x.ndim - 2)])
            return x.reshape(rows, -1, CHUNK, *x.shape[2:]).swapaxes(0, 1)

        chunks = jax.tree.map(in_chunks, by_head(queries, writes._replace(log_decays=log_decays)))
        _, heads, value_dim = writes.values.shape
        empty = jnp.zeros((rows, heads, queries.shape[2], value_dim), jnp.float32)
        _, read = lax.scan(jax.vmap(partial(chunk_of_heads, is_delta=is_delta)), empty, chunks)
        read = read.swapaxes(0, 1).reshape(rows, -1, heads, value_dim)[:, :length]
        return read.reshape(writes.values.shape).astype(writes.values.dtype), state
