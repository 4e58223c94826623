"""The gated recurrence on Pallas's Triton backend. A block keeps a strip of a head's matrix in
its registers while it passes over a request's tokens.

Short requests get a block each. Long ones are few, so a second launch deals them out to a few.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.delta_rule import Tokens, chunk_step, token_step

_STRIP = 32  # Columns. Each strip of a head is a recurrence of its own.
_CHUNK = 32
_LONG_AT_ONCE = 8


class _Request(NamedTuple):
    row: Array
    start: Array
    length: Array
    kept: Array
    position: Array


@partial(jax.jit, static_argnums=(3, 4, 5))
def recur(
    matrices: Array,
    inputs: tuple[Array, ...],
    requests: Array,
    is_delta: bool,
    most_short: int,
    interpret: bool,
) -> tuple[Array, Array]:
    tokens, (_, heads, _, value_dim) = Tokens(*inputs), matrices.shape
    out = jax.ShapeDtypeStruct(tokens.value.shape, tokens.value.dtype)
    call = partial(
        pl.pallas_call,
        out_shape=(out, jax.ShapeDtypeStruct(matrices.shape, matrices.dtype)),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
    )
    strips = pl.cdiv(value_dim, _STRIP)
    results = call(
        partial(_by_token, is_delta, most_short),
        grid=(strips, heads, len(requests)),
        input_output_aliases={0: 1},
        name="triton_recurrence_tokens",
    )(matrices, requests, tokens)
    if not (most_long := min(len(requests), out.shape[0] // (most_short + 1))):
        return results
    is_long = requests[:, 2] > most_short
    [long] = jnp.nonzero(is_long, size=most_long)
    return call(
        partial(_by_chunk, is_delta),
        grid=(strips, heads, min(most_long, _LONG_AT_ONCE)),
        input_output_aliases={0: 0, 1: 1},
        name="triton_recurrence_chunks",
    )(*results, requests[long], is_long.sum(dtype=jnp.int32)[None], tokens)


class _Strip(NamedTuple):
    """What this block is for."""

    head: Array
    key_head: Array
    dims: Array
    columns: Array

    @staticmethod
    def of(matrices: Any, tokens: Tokens) -> "_Strip":
        (_, heads, key_dim, value_dim), head = matrices.shape, pl.program_id(1)
        width = min(_STRIP, value_dim)
        columns = pl.program_id(0) * width + jnp.arange(width)
        return _Strip(head, head // (heads // tokens.key.shape[1]), jnp.arange(key_dim), columns)

    def within(self, request: _Request) -> tuple[Array, ...]:
        return request.row, self.head, self.dims[:, None], self.columns[None, :]

    def first_matrix(self, matrices: Any, request: _Request) -> Array:
        return jnp.where(request.position > 0, matrices[self.within(request)], 0)


def _read(requests: Any, index: Array) -> _Request:
    return _Request(*(requests[index, column] for column in range(len(_Request._fields))))


def _by_token(
    is_delta: bool,
    most_short: int,
    _old: Any,
    requests: Any,
    tokens: Tokens,
    out: Any,
    matrices: Any,
) -> None:
    request, strip = _read(requests, pl.program_id(2)), _Strip.of(matrices, tokens)

    def step(nth: Array, matrix: Array) -> Array:
        at = request.start + nth
        token = Tokens(
            tokens.query[at, strip.key_head, strip.dims].astype(jnp.float32),
            tokens.key[at, strip.key_head, strip.dims].astype(jnp.float32),
            tokens.value[at, strip.head, strip.columns].astype(jnp.float32),
            tokens.log_decay[at, strip.head],
            tokens.rate[at, strip.head],
        )
        matrix, output = token_step(matrix, token, is_delta)
        out[at, strip.head, strip.columns] = output.astype(out.dtype)
        return matrix

    @pl.when((request.length > 0) & (request.length <= most_short))
    def _() -> None:
        matrix = lax.fori_loop(0, request.kept, step, strip.first_matrix(matrices, request))
        matrices[strip.within(request)] = matrix
        if most_short > 1:
            lax.fori_loop(request.kept, request.length, step, matrix)


def _by_chunk(
    is_delta: bool,
    _out: Any,
    _old: Any,
    requests: Any,
    count: Any,
    tokens: Tokens,
    out: Any,
    matrices: Any,
) -> None:
    strip, first, stride = _Strip.of(matrices, tokens), pl.program_id(2), pl.num_programs(2)

    def step(request: _Request, nth: Array, matrix: Array) -> Array:
        offsets = nth * _CHUNK + jnp.arange(_CHUNK)
        at, is_live = request.start + offsets, offsets < request.length

        def rows(array: Any, head: Array, columns: Array) -> tuple[Any, Array]:
            mask = jnp.broadcast_to(is_live[:, None], (_CHUNK, len(columns)))
            return array.at[at[:, None], head, columns[None, :]], mask

        def load(window: Any, mask: Array) -> Array:
            return pltriton.load(window, mask=mask, other=0.0).astype(jnp.float32)

        chunk = Tokens(
            load(*rows(tokens.query, strip.key_head, strip.dims)),
            load(*rows(tokens.key, strip.key_head, strip.dims)),
            load(*rows(tokens.value, strip.head, strip.columns)),
            load(tokens.log_decay.at[at, strip.head], is_live),
            load(tokens.rate.at[at, strip.head], is_live),
        )
        matrix, output = chunk_step(matrix, chunk, is_delta)
        target, mask = rows(out, strip.head, strip.columns)
        pltriton.store(target, output.astype(out.dtype), mask=mask)
        return matrix

    def run(deal: Array, _: None) -> None:
        request = _read(requests, first + deal * stride)
        start, steps = (
            strip.first_matrix(matrices, request),
            (request.length + _CHUNK - 1) // _CHUNK,
        )
        matrices[strip.within(request)] = lax.fori_loop(0, steps, partial(step, request), start)

    lax.fori_loop(0, (count[0] - first + stride - 1) // stride, run, None)
