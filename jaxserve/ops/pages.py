"""The plain KV layout, `[pages, page size, kv_heads, D]`, that XLA and Pallas share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.interface import PageShape
from jaxserve.ops.quantize import FP8, to_fp8, to_int8


class Pages(NamedTuple):
    keys: Array
    values: Array
    scales: tuple[Array, Array] | None = None
    """Of int8 keys and of int8 values: float32 `[pages, kv_heads or more, page size]`."""


def allocate_pages(num_pages: int, page: PageShape, dtype: DTypeLike) -> Pages:
    pools = jnp.zeros((num_pages, *page), dtype), jnp.zeros((num_pages, *page), dtype)
    if jnp.dtype(dtype) != jnp.int8:
        return Pages(*pools)
    shape = num_pages, page.kv_heads, page.tokens
    return Pages(*pools, (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)))


def recut_pages(pages: Pages, num_pages: int, page: PageShape) -> Pages:
    """Larger heads leave some of the scales unused."""
    scales = jax.tree.map(lambda pool: pool.reshape(num_pages, -1, page.tokens), pages.scales)
    return Pages(
        pages.keys.reshape(num_pages, *page), pages.values.reshape(num_pages, *page), scales
    )


def write_pages(
    pages: Pages,
    keys: Array,
    values: Array,
    slots: Array,
    dtype: DTypeLike | None = None,
    heads: Array | None = None,
) -> Pages:
    """`dtype` is the type whose bits the pages hold, if it isn't their own. `heads` says for each
    token which of a page's it has, if not the first."""
    dtype, page_size = jnp.dtype(dtype or pages.keys.dtype), pages.keys.shape[1]
    page, offset = jnp.divmod(slots, page_size)

    def write(pool: Array, new: Array) -> Array:
        new = (to_fp8(new) if dtype == FP8 else new.astype(dtype)).view(pool.dtype)
        at = (
            pool.at[page, offset]
            if heads is None
            else pool.at[page[:, None], offset[:, None], heads]
        )
        return at.set(new, mode="drop", wrap_negative_indices=False)

    def write_scales(pool: Array, new: Array) -> Array:
        own = jnp.arange(new.shape[1])[None] if heads is None else heads
        at = pool.at[page[:, None], own, offset[:, None]]
        return at.set(new, mode="drop", wrap_negative_indices=False)

    scales = None
    if pages.scales:
        (keys, key_scales), (values, value_scales) = to_int8(keys), to_int8(values)
        scales = jax.tree.map(write_scales, pages.scales, (key_scales, value_scales))
    return Pages(write(pages.keys, keys), write(pages.values, values), scales)
