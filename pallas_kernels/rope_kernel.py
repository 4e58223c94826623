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
    cos: Array,
    sin: Array,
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
        input_output_aliases={4: 1, 5: 2},
        compiler_params=pltriton.CompilerParams(num_warps=4),
        interpret=interpret,
        name="triton_rope_and_write",
    )(heads, cos, sin, slots, k, v)
    return q, k.reshape(k_pages.shape), v.reshape(v_pages.shape)


def _kernel(
    heads: Any, cosines: Any, sines: Any, slots: Any, _k: Any, _v: Any, q: Any, k: Any, v: Any
) -> None:
    token, half = pl.program_id(0), cosines.shape[1]
    q_heads, kv_heads = q.shape[1], k.shape[1]
    dims = jnp.arange(half)[None, :], half + jnp.arange(half)[None, :]
    cos, sin = cosines[token, jnp.arange(half)][None, :], sines[token, jnp.arange(half)][None, :]

    def move(first_head: int, target: Any, row: Array, rotates: bool) -> None:
        count = target.shape[1]
        head = jnp.arange(pl.next_power_of_2(count))[:, None]
        exists = jnp.broadcast_to(head < count, (len(head), half))
        x, y = (
            pltriton.load(heads.at[token, first_head + head, dim], mask=exists, other=0.0)
            for dim in dims
        )
        if rotates:
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
            x, y = x * cos - y * sin, y * cos + x * sin
        for dim, values in zip(dims, (x, y), strict=True):
            pltriton.store(target.at[row, head, dim], values.astype(target.dtype), mask=exists)

    move(0, q, token, rotates=True)
    slot = slots[token]

    @pl.when((slot >= 0) & (slot < k.shape[0]))
    def _() -> None:
        move(q_heads, k, slot, rotates=True)
        move(q_heads + kv_heads, v, slot, rotates=False)
