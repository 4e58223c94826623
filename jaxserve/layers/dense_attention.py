"""Attention for training: causal, differentiable, and with memory linear in the length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.interface import AttentionOptions, LayerKV
from jaxserve.ops.rotary import Rotary

_QUERIES_AT_ONCE = 256
_BANDS = 4  # Each stops at its own last key. More would skip more, and take longer to compile.
_LARGEST_CUDNN_HEAD = 128  # On every card from Ampere on.


class Heads(NamedTuple):
    """Each is `[rows, length, heads, D]`."""

    queries: Array
    keys: Array
    values: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseAttend:
    """An `Attend` whose KV is the batch's own.

    The flat batch is rows of one length, end to end. A row may hold several sequences.
    """

    positions: Array  # int32[rows, length]: each token's, in its own sequence
    is_text: Array | None = None
    """Of that shape, and False for padding, whose results are unspecified."""

    def __call__(
        self,
        kv: LayerKV,
        queries: Array,
        new: Sequence[Array],
        rotary: Rotary | None,
        options: AttentionOptions,
    ) -> tuple[Array, LayerKV]:
        rotate = rotary or (lambda heads: heads)
        kv = (rotate(new[0]), new[1]) if new else kv
        heads = Heads._make(
            x.reshape(*self.positions.shape, *x.shape[1:]) for x in (rotate(queries), *kv)
        )
        implementation = fused_implementation(heads.keys, options)
        if implementation is None:
            return self.in_blocks(heads, options).reshape(queries.shape), kv
        attended = lax.cond(
            (self._starts.sum(axis=1) <= 1).all(),
            lambda: self.fused(heads, options, implementation),
            lambda: self.in_blocks(heads, options),
        )
        return attended.reshape(queries.shape), kv

    def fused(
        self, heads: Heads, options: AttentionOptions, implementation: Literal["cudnn", "xla"]
    ) -> Array:
        """As `in_blocks`, for one sequence to a row. That moves to the front, and needs no mask."""
        firsts, roll = self._starts.argmax(axis=1), jax.vmap(lambda x, by: jnp.roll(x, by, axis=0))
        attended = jax.nn.dot_product_attention(
            *(roll(x.astype(heads.keys.dtype), -firsts) for x in heads),
            scale=options.scale,
            is_causal=True,
            local_window_size=(options.window - 1, 0) if options.window else None,
            implementation=implementation,
        )
        return roll(attended, firsts).astype(jnp.float32)

    def in_blocks(self, heads: Heads, options: AttentionOptions) -> Array:
        """float32, in the shape of the queries."""
        queries, keys, values = heads
        rows, length, kv_heads, size = keys.shape
        height = min(_QUERIES_AT_ONCE, length)
        count = -(-length // height)

        def by_block(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0), (0, -length % height), *[(0, 0)] * (x.ndim - 2)], mode="edge")
            return x.reshape(rows, count, height, *x.shape[2:]).swapaxes(0, 1)

        indices = jnp.arange(length)[None].repeat(rows, axis=0)
        earliest = indices - jnp.minimum(self.positions, (options.window or length) - 1)
        grouped = by_block(queries.reshape(rows, length, kv_heads, -1, size))
        blocks = grouped.transpose(0, 1, 3, 4, 2, 5), by_block(earliest), by_block(indices)
        keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)

        def band(first: int, last: int) -> Array:
            start = max(first * height - (options.window or length) + 1, 0)
            seen = slice(start, last * height)
            own_keys, own_values = keys[:, :, seen], values[:, :, seen]

            @jax.checkpoint  # Or a gradient would keep a score for every pair of tokens.
            def attend(block: tuple[Array, Array, Array]) -> Array:
                queries, earliest, latest = block
                earliest, latest = earliest - start, latest - start
                return _attend(queries, own_keys, own_values, earliest, latest, options)

            return lax.map(attend, tuple(x[first:last] for x in blocks))

        step = -(-count // _BANDS)
        attended = jnp.concatenate([band(first, first + step) for first in range(0, count, step)])
        return attended.transpose(1, 0, 4, 2, 3, 5).reshape(rows, -1, *queries.shape[2:])[
            :, :length
        ]

    @property
    def _starts(self) -> Array:
        """Whether each token begins a sequence."""
        is_first = self.positions == 0
        return is_first if self.is_text is None else is_first & self.is_text


def fused_implementation(keys: Array, options: AttentionOptions) -> Literal["cudnn", "xla"] | None:
    """cuDNN's attention, where it serves."""
    size, is_plain = keys.shape[-1], options.sinks is None and not options.soft_cap
    fits = keys.dtype == jnp.bfloat16 and size % 8 == 0 and size <= _LARGEST_CUDNN_HEAD
    return "cudnn" if is_plain and fits and jax.default_backend() == "gpu" else None


def _attend(
    queries: Array,  # [rows, kv_heads, group, height, D]
    keys: Array,  # [rows, kv_heads, length, D]
    values: Array,
    earliest: Array,  # [rows, height]: the first key that each query sees
    latest: Array,
    options: AttentionOptions,
) -> Array:
    index = jnp.arange(keys.shape[2])[None, None]
    visible = (index >= earliest[..., None]) & (index <= latest[..., None])
    scores = options.scaled(_einsum("bhgqd,bhkd->bhgqk", queries, keys))
    scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    sinks = None if options.sinks is None else options.sinks.reshape(1, keys.shape[1], -1, 1, 1)
    if sinks is not None:
        peak = lax.stop_gradient(jnp.maximum(peak, sinks))
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sinks - peak)
    return _einsum("bhgqk,bhkd->bhgqd", weights.astype(values.dtype), values) / total


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.float32)
