"""Attention, matmuls and token choice on NVIDIA GPUs, through the kernels of `pallas_kernels`."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.formats import FLOATS, INT8
from jaxserve.ops.interface import PackedWeight, PageShape, RaggedBatch, Summary, Truncation
from jaxserve.ops.pages import Pages, allocate_pages, write_pages
from jaxserve.ops.rotary import Rotary, rotate_then_write
from jaxserve.ops.xla import XlaDense
from jaxserve.ops.xla.experts import Routes
from jaxserve.ops.xla.top_tokens import SPAN, top_tokens


@dataclass(frozen=True)
class PallasAttention:
    name: Literal["mosaic", "triton"]
    interpret: bool = False
    fuses_rope: bool = True

    def allocate(self, num_pages: int, page: PageShape, dtype: DTypeLike) -> Pages:
        return allocate_pages(num_pages, page, dtype)

    def write_kv(self, kv: Pages, keys: Array, values: Array, slots: Array) -> Pages:
        return write_pages(kv, keys, values, slots)

    def rotate_and_write(
        self, kv: Pages, queries: Array, keys: Array, values: Array, rotary: Rotary, slots: Array
    ) -> tuple[Array, Pages]:
        if not self.fuses_rope or kv.keys.dtype != jnp.bfloat16:
            return rotate_then_write(self, kv, queries, keys, values, rotary, slots)
        heads, angles = (queries, keys, values), (rotary.cos, rotary.sin)
        with jax.named_scope("write_kv"):
            queries, keys, values = pallas_kernels.triton_rope_and_write(
                *heads, *angles, kv.keys, kv.values, slots, interpret=self.interpret
            )
        return queries, Pages(keys, values)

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
    """One kernel adds and normalises, and one multiplies int8 matrices and experts in bfloat16.

    The rest is XLA's, and so is the work of a kernel that is off.
    """

    float32_products: bool = False
    name: str = "triton"
    interpret: bool = False
    fuses_norm: bool = True
    multiplies: bool = True

    def add_rms_norm(
        self, x: Array, update: Array, scale: Array, epsilon: float, live: Array, offset: float = 0
    ) -> tuple[Array, Array]:
        if not self.fuses_norm:
            return super().add_rms_norm(x, update, scale, epsilon, live, offset)
        return pallas_kernels.triton_add_norm(
            x, update, scale, epsilon=epsilon, offset=offset, interpret=self.interpret
        )

    def matmul(self, x: Array, weight: PackedWeight, float32_result: bool) -> Array:
        if weight.format != INT8 or not self.multiplies:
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
        if not self.multiplies:
            return super().tile_height(tokens_per_expert)
        if tokens_per_expert >= 256:
            return 128
        return next((height for height in (16, 32) if tokens_per_expert < height), 64)

    def tiled_matmul(self, tiles: Array, weights: PackedWeight, routes: Routes) -> Array:
        if weights.format not in (FLOATS, INT8) or not self.multiplies:
            return super().tiled_matmul(tiles, weights, routes)
        return pallas_kernels.triton_expert_matmul(
            tiles,
            weights.data,
            weights.scales,
            routes.experts,
            routes.num_tiles,
            interpret=self.interpret,
        )


@dataclass(frozen=True)
class PallasChoice:
    """Its kernels read only the rows that need them, and make no copy of the logits."""

    name: str = "triton"
    interpret: bool = False

    def cutoff(self, logits: Array, temperature: Array, limits: Truncation, live: Array) -> Array:
        return pallas_kernels.triton_cutoff(
            logits, temperature, *limits, live, interpret=self.interpret
        )

    def summarize(self, logits: Array, token_ids: Array, k: int, is_wanted: Array) -> Summary:
        peaks, log_normalizer, num_higher, chosen = pallas_kernels.triton_summary(
            logits, token_ids, is_wanted, span=SPAN, interpret=self.interpret
        )
        return Summary(log_normalizer, num_higher, chosen, *top_tokens(logits, peaks, k))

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
