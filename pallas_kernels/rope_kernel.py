"""RoPE and both writes to the KV pool, on Pallas's Triton backend: one block a token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton


@partial(jax.jit, static_argnums=6)
def rope_and_write(
    heads: Array,
    cos: Array | None,
    sin: Array | None,
    k_pages: Array,
    v_pages: Array,
    slots: Array,
    interpret: bool,
) -> tuple[Array, Array, Array]:
    """A row of `heads` is a token's queries, then its keys, then its values."""
    _, _, kv_heads, head_dim = k_pages.shape
    heads = heads.reshape(len(heads), -1, head_dim)
    queries = ShapeDtypeStruct((len(heads), heads.shape[1] - 2 * kv_heads, head_dim), jnp.bfloat16)
    k, v = (pages.reshape(-1, kv_heads, head_dim) for pages in (k_pages, v_pages))
    pool = ShapeDtypeStruct(k.shape, k.dtype)
    q, k, v = pl.pallas_call(
        _kernel,
        out_shape=(queries, pool, pool),
        grid=(len(heads),),
        input_output_aliases={1: 1, 2: 2},
        compiler_params=pltriton.CompilerParams(num_warps=4),
        interpret=interpret,
        name="triton_rope_and_write",
    )(heads, k, v, slots, cos, sin)
    return q, k.reshape(k_pages.shape), v.reshape(v_pages.shape)


def _kernel(
    heads: Any, _k: Any, _v: Any, slots: Any, cosines: Any, sines: Any, q: Any, k: Any, v: Any
) -> None:
    token, (q_heads, head_dim), kv_heads = pl.program_id(0), q.shape[1:], k.shape[1]
    pairs = 0 if cosines is None else cosines.shape[1]

    def move(first_head: int, target: Any, row: Array, pairs: int) -> None:
        """Rotates so many pairs of each head, and copies the rest of it."""
        count = target.shape[1]
        head = jnp.arange(pl.next_power_of_2(count))[:, None]

        def columns(start: int, size: int) -> tuple[Array, Array]:
            dim = jnp.arange(pl.next_power_of_2(size))[None, :]
            return start + dim, (head < count) & (dim < size)

        def load(dim: Array, exists: Array) -> Array:
            return pltriton.load(heads.at[token, first_head + head, dim], mask=exists, other=0.0)

        def store(dim: Array, exists: Array, values: Array) -> None:
            pltriton.store(target.at[row, head, dim], values.astype(target.dtype), mask=exists)

        if pairs:
            first, second = columns(0, pairs), columns(pairs, pairs)
            angle = jnp.minimum(jnp.arange(pl.next_power_of_2(pairs)), pairs - 1)
            cos, sin = cosines[token, angle][None, :], sines[token, angle][None, :]
            x, y = load(*first).astype(jnp.float32), load(*second).astype(jnp.float32)
            store(*first, x * cos - y * sin)
            store(*second, y * cos + x * sin)
        if 2 * pairs < head_dim:
            rest = columns(2 * pairs, head_dim - 2 * pairs)
            store(*rest, load(*rest))

    move(0, q, token, pairs)
    slot = slots[token]

    @pl.when((slot >= 0) & (slot < k.shape[0]))
    def _() -> None:
        move(q_heads, k, slot, pairs)
        move(q_heads + kv_heads, v, slot, pairs=0)
