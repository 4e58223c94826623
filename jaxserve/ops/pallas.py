"""Attention and token choice on NVIDIA GPUs, through the kernels of `pallas_kernels`."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.interface import PageShape, RaggedBatch
from jaxserve.ops.pages import Pages, allocate_pages, write_pages
from jaxserve.ops.xla import XlaChoice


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
            queries.astype(jnp.bfloat16),
            kv.keys,
            kv.values,
            batch.page_table,
            batch.kv_lens,
            batch.query_starts,
            kv.scales,
            scale=scale,
            window=window,
            causal=causal,
            interpret=self.interpret,
        )


@dataclass(frozen=True)
class PallasChoice(XlaChoice):
    """Draws and verifies in the kernel. Cut-offs and normalizers are XLA's."""

    name: str = "triton"
    interpret: bool = False

    def draw(
        self, logits: Array, temperature: Array, cutoff: Array, keys: Array, live: Array
    ) -> Array:
        no_drafts = jnp.full(len(logits), NO_DRAFT, jnp.int32)
        return self.verify(logits, temperature, cutoff, keys, no_drafts, live)[0]

    def verify(
        self,
        logits: Array,
        temperature: Array,
        cutoff: Array,
        keys: Array,
        drafts: Array,
        live: Array,
    ) -> tuple[Array, Array]:
        return pallas_kernels.triton_verify(
            logits, temperature, cutoff, keys, drafts, live, interpret=self.interpret
        )
