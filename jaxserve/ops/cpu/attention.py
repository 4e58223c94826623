"""Paged attention on the CPU kernels."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxserve.ops.cpu.library import Kernels, check_shape
from jaxserve.ops.interface import AttentionOptions, PageShape, RaggedBatch
from jaxserve.ops.quantize import FP8
from jaxserve.ops.rotary import rotate_then_write

_BLOCK = 16  # The layout is described in kernels/kv_pool.h.
_MAX_HEAD_DIM = 512
# Integers, since XLA scatters into narrow floats by converting the whole pool.
_STORAGE = {
    jnp.dtype(jnp.bfloat16): jnp.uint16,
    jnp.dtype(jnp.int8): jnp.int8,
    jnp.dtype(FP8): jnp.uint8,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CpuPages:
    blocks: Array  # [pages, kv_heads, blocks, keys and values, 16 tokens' worth]
    page: PageShape = field(metadata={"static": True})
    parts: int = field(default=1, metadata={"static": True})
    """The kernels see each page of `blocks` as this many. XLA would copy it to reshape it."""

    @property
    def layout(self) -> dict[str, Any]:
        return {
            "pages": np.int64(len(self.blocks) * self.parts),
            "heads": np.int64(self.page.kv_heads),
        }


def check_page(page: PageShape) -> None:
    if page.tokens % _BLOCK:
        raise ValueError(
            f"the CPU kernels need pages of a multiple of {_BLOCK} tokens, not {page.tokens}"
        )
    if page.head_dim % 2 or page.head_dim > _MAX_HEAD_DIM:
        raise ValueError(
            f"the CPU kernels need an even head size up to {_MAX_HEAD_DIM}, not {page.head_dim}"
        )


@dataclass(frozen=True)
class CpuAttention:
    kernels: Kernels
    name: str = "cpu"

    def allocate(self, num_pages: int, page: PageShape, dtype: DTypeLike) -> CpuPages:
        if (dtype := jnp.dtype(dtype)) not in _STORAGE:
            raise ValueError(
                f"the CPU kernels need bfloat16, int8 or {jnp.dtype(FP8)} KV, not {dtype}"
            )
        check_page(page)
        padded_dim = page.head_dim + -page.head_dim % _BLOCK
        scale_bytes = 4 if dtype == jnp.int8 else 0
        shape = (
            num_pages,
            page.kv_heads,
            page.tokens // _BLOCK,
            2,
            _BLOCK * (padded_dim + scale_bytes),
        )
        pool = ShapeDtypeStruct(shape, _STORAGE[dtype])
        return CpuPages(self.kernels.call("allocate_kv", pool), page)

    def recut(self, kv: CpuPages, num_pages: int, page: PageShape) -> CpuPages:
        parts, rest = divmod(num_pages, len(kv.blocks))
        width = parts * page.kv_heads * page.head_dim
        if (
            rest
            or width != kv.parts * kv.page.kv_heads * kv.page.head_dim
            or kv.page.head_dim % _BLOCK
        ):
            raise ValueError(f"the CPU kernels can't recut {kv.page} as {parts} of {page}")
        return CpuPages(kv.blocks, page, parts)

    def write_kv(self, kv: CpuPages, keys: Array, values: Array, slots: Array) -> CpuPages:
        check_shape("keys", keys, len(slots), kv.page.kv_heads, kv.page.head_dim)
        check_shape("values", values, *keys.shape)
        pool = ShapeDtypeStruct(kv.blocks.shape, kv.blocks.dtype)
        operands = kv.blocks, keys.astype(jnp.bfloat16), values.astype(jnp.bfloat16), slots
        return replace(
            kv, blocks=self.kernels.call("write_kv", pool, *operands, in_place=1, **kv.layout)
        )

    rotate_and_write = rotate_then_write

    def attend(
        self, queries: Array, kv: CpuPages, batch: RaggedBatch, options: AttentionOptions
    ) -> Array:
        scale, window, causal, soft_cap, sinks = options
        tokens, heads, _ = queries.shape
        if heads % kv.page.kv_heads:
            raise ValueError(f"{heads} query heads can't share {kv.page.kv_heads} KV heads")
        if scale <= 0 or (window is not None and window <= 0):
            raise ValueError(f"scale and window must be positive, not {scale} and {window}")
        check_shape("queries", queries, tokens, heads, kv.page.head_dim)
        check_shape("kv_lens", batch.kv_lens, len(batch.page_table))
        check_shape("query_starts", batch.query_starts, len(batch.page_table) + 1)
        if sinks is not None:
            check_shape("sinks", sinks, heads)
        return self.kernels.call(
            "attend",
            ShapeDtypeStruct(queries.shape, jnp.bfloat16),
            queries.astype(jnp.bfloat16),
            kv.blocks,
            *batch,
            *([] if sinks is None else [sinks.astype(jnp.bfloat16)]),
            scale=np.float32(scale),
            window=np.int64(window or 0),
            causal=causal,
            **kv.layout,
            soft_cap=np.float32(soft_cap or 0),
        )
