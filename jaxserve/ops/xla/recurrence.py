"""Recurrent layers over a ragged batch in plain XLA, whose cost follows the real lengths."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.interface import RowBatch, Writes
from pallas_kernels.delta_rule import Tokens, chunk_step, token_step

CHUNK = 32


@dataclass(frozen=True)
class XlaRecurrence:
    name: str = "xla"

    def convolve(
        self, windows: Array, x: Array, taps: Array, bias: Array | None, batch: RowBatch, silu: bool
    ) -> tuple[Array, Array]:
        num_rows, size, _ = windows.shape
        token = jnp.arange(len(x))
        has_begun = (token[:, None] >= batch.starts[None]) & (batch.lengths > 0)[None]
        owner = jnp.where(has_begun, jnp.arange(len(batch.rows))[None], 0).max(axis=1)
        rows, offsets = batch.rows[owner], token - batch.starts[owner]
        positions = batch.positions[owner] + offsets

        def earlier(lag: int) -> Array:
            stored = jnp.where(
                (positions >= lag)[:, None], windows[rows, (positions - lag) % size], 0
            )
            return jnp.where((offsets >= lag)[:, None], jnp.roll(x, lag, axis=0), stored)

        result = tapped([x, *map(earlier, range(1, len(taps)))], taps, bias, silu)
        # Its last tokens are written, after all that was there has been read.
        remaining = batch.lengths[owner] - offsets
        targets = jnp.where((remaining > 0) & (remaining <= size), rows, num_rows)
        result, targets = lax.optimization_barrier((result, targets))
        return result, windows.at[targets, positions % size].set(x.astype(jnp.float32), mode="drop")

    def scan(
        self,
        matrices: Array,
        queries: Array,
        writes: Writes,
        batch: RowBatch,
        is_delta: bool,
        max_drafts: int,
    ) -> tuple[Array, Array]:
        tokens = by_head(queries, writes)
        by_token = jax.vmap(partial(token_step, is_delta=is_delta))

        def one_token(start: Array, nth: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            matrix, output = by_token(carry[0], jax.tree.map(lambda x: x[start + nth], tokens))
            return matrix, carry[1].at[start + nth].set(output)

        def one_chunk(own: RowBatch, nth: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            offsets = nth * CHUNK + jnp.arange(CHUNK)
            at = jnp.where(offsets < own.lengths, own.starts + offsets, len(queries))
            chunk = jax.tree.map(lambda x: x.at[at].get(mode="fill", fill_value=0), tokens)
            matrix, output = chunk_of_heads(carry[0], chunk, is_delta)
            return matrix, carry[1].at[at].set(output, mode="drop")

        def one_request(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            matrices, out = carry
            own = RowBatch._make(column[order[index]] for column in batch)
            is_short, step = own.lengths <= 1 + max_drafts, partial(one_token, own.starts)
            state = jnp.where(own.positions > 0, matrices[own.rows], 0), out
            if len(queries) > 1 + max_drafts:
                num_chunks = jnp.where(is_short, 0, -(-own.lengths // CHUNK))
                state = lax.fori_loop(0, num_chunks, partial(one_chunk, own), state)
            kept, out = state = lax.fori_loop(0, jnp.where(is_short, own.kept, 0), step, state)
            if max_drafts:
                _, out = lax.fori_loop(own.kept, own.lengths, step, state)
            return matrices.at[own.rows].set(kept), out

        [order] = jnp.nonzero(batch.lengths, size=len(batch.lengths))
        start = matrices, jnp.zeros(writes.values.shape, jnp.float32)
        matrices, out = lax.fori_loop(0, jnp.count_nonzero(batch.lengths), one_request, start)
        return out.astype(writes.values.dtype), matrices

    def save(
        self, pools: list[Array], states: list[Array], row: Array, blocks: Array
    ) -> list[Array]:
        words = jnp.concatenate([state[row].ravel() for state in states]).view(jnp.uint32)
        ends = list(accumulate(len(blocks) * pool.nbytes // len(pool) // 4 for pool in pools))
        parts = jnp.split(jnp.pad(words, (0, ends[-1] - len(words))), ends[:-1])

        def write(pool: Array, part: Array) -> Array:
            bits = _bits(pool)
            pages = lax.bitcast_convert_type(part, bits.dtype).reshape(len(blocks), *pool.shape[1:])
            return bits.at[blocks].set(pages, mode="drop").view(pool.dtype)

        return list(map(write, pools, parts))

    def restore(
        self, states: list[Array], pools: list[Array], row: Array, blocks: Array
    ) -> list[Array]:
        def read(pool: Array) -> Array:
            pages = _bits(pool)[blocks]
            pages = pages.ravel() if pool.itemsize == 4 else pages.reshape(-1, 4 // pool.itemsize)
            return lax.bitcast_convert_type(pages, jnp.float32)

        words = jnp.concatenate([read(pool) for pool in pools])
        *parts, _ = jnp.split(words, list(accumulate(state.size // len(state) for state in states)))
        return [
            state.at[row].set(part.reshape(state.shape[1:]), mode="drop")
            for state, part in zip(states, parts, strict=True)
        ]


def _bits(pool: Array) -> Array:
    """XLA may move narrow floats by way of float32, which would change those that are NaN."""
    is_narrow_float = jnp.issubdtype(pool.dtype, jnp.floating) and pool.itemsize < 4
    return pool.view(f"uint{8 * pool.itemsize}") if is_narrow_float else pool


def tapped(lagged: list[Array], taps: Array, bias: Array | None, silu: bool) -> Array:
    """A convolution's result, from its input at each lag."""
    total = jnp.zeros(lagged[0].shape, jnp.float32)
    for x, tap in zip(lagged, taps[::-1].astype(jnp.float32), strict=True):
        total += x * tap[None]
    total = total if bias is None else total + bias[None]
    return (jax.nn.silu(total) if silu else total).astype(lagged[0].dtype)


def by_head(queries: Array, writes: Writes) -> Tokens:
    """In float32, with a query and a key for every head."""
    repeats = writes.values.shape[1] // queries.shape[1]
    shared = (x.repeat(repeats, axis=1) for x in (queries, writes.keys))
    return Tokens._make(x.astype(jnp.float32) for x in (*shared, *writes[1:]))


def chunk_of_heads(matrices: Array, chunk: Tokens, is_delta: bool) -> tuple[Array, Array]:
    """`chunk_step` for `[heads, K, V]` and `[C, heads, ...]`."""
    step = partial(chunk_step, is_delta=is_delta, precision=lax.Precision.HIGHEST)
    return jax.vmap(step, in_axes=(0, 1), out_axes=(0, 1))(matrices, chunk)
