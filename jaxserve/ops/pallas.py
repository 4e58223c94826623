"""Attention, matmuls and token choice on NVIDIA GPUs, through the kernels of `pallas_kernels`."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.interface import PackedWeight, PageShape, RaggedBatch
from jaxserve.ops.pages import Pages, allocate_pages, write_pages
from jaxserve.ops.xla import XlaChoice, XlaDense
from jaxserve.ops.xla.experts import Routes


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
class PallasDense(XlaDense):
    """Multiplies int8 matrices and experts in the kernel, in bfloat16. The rest is XLA's."""

    float32_products: bool = False
    name: str = "triton"
    interpret: bool = False

    def matmul(self, x: Array, weight: PackedWeight, float32_result: bool) -> Array:
        if weight.scales is None:
            return super().matmul(x, weight, float32_result)
        dtype = jnp.float32 if float32_result else weight.dtype
        return pallas_kernels.triton_matmul(
            x.astype(weight.dtype),
            weight.data,
            weight.scales,
            dtype=dtype,
            interpret=self.interpret,
        )

    def tile_height(self, tokens_per_expert: int) -> int:
        """Each tile reads its expert anew, so one holds a whole share until products cost more."""
        if tokens_per_expert >= 256:
            return 128
        return next((height for height in (16, 32) if tokens_per_expert < height), 64)

    def tiled_matmul(self, tiles: Array, weights: PackedWeight, routes: Routes) -> Array:
        return pallas_kernels.triton_expert_matmul(
            tiles,
            weights.data,
            weights.scales,
            routes.experts,
            routes.num_tiles,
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
