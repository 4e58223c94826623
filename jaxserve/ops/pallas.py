"""Attention on NVIDIA GPUs, through the kernels of `pallas_kernels`."""

from dataclasses import dataclass
from typing import Literal

from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxserve.ops.interface import PageShape, RaggedBatch
from jaxserve.ops.pages import Pages, allocate_pages, write_pages


@dataclass(frozen=True)
class PallasAttention:
    name: Literal["mosaic", "triton"]
    interpret: bool = False

    def allocate(self, num_pages: int, page: PageShape, dtype: DTypeLike) -> Pages:
        return allocate_pages(num_pages, page, dtype)

    def write_kv(self, kv: Pages, keys: Array, values: Array, slots: Array) -> Pages:
        return write_pages(kv, keys, values, slots)

    def attend(
        self,
        queries: Array,
        kv: Pages,
        batch: RaggedBatch,
        *,
        scale: float,
        window: int | None = None,
        causal: bool = True,
    ) -> Array:
        is_mosaic = self.name == "mosaic"
        kernel = pallas_kernels.mosaic_attention if is_mosaic else pallas_kernels.triton_attention
        return kernel(
            queries.astype(kv.keys.dtype),
            kv.keys,
            kv.values,
            batch.page_table,
            batch.kv_lens,
            batch.query_starts,
            scale=scale,
            window=window,
            causal=causal,
            interpret=self.interpret,
        )
