"""The plain KV layout, `[pages, page size, kv_heads, D]`, that XLA and Pallas share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.interface import PageShape


class Pages(NamedTuple):
    keys: Array
    values: Array


def allocate_pages(num_pages: int, page: PageShape, dtype: DTypeLike) -> Pages:
    shape = (num_pages, *page)
    return Pages(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def write_pages(pages: Pages, keys: Array, values: Array, slots: Array) -> Pages:
    def write(pool: Array, new: Array) -> Array:
        flat = pool.reshape(-1, *pool.shape[2:])
        flat = flat.at[slots].set(new.astype(pool.dtype), mode="drop", wrap_negative_indices=False)
        return flat.reshape(pool.shape)

    return Pages(write(pages.keys, keys), write(pages.values, values))
