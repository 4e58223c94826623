"""Attention, recurrence, matmuls and token choice on NVIDIA GPUs, through `pallas_kernels`."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.formats import FLOATS, Grouped
from jaxserve.ops.interface import (
    AttentionOptions,
    PackedWeight,
    PageShape,
    RaggedBatch,
    RowBatch,
    Summary,
    Truncation,
    Writes,
)
from jaxserve.ops.pages import Pages, allocate_pages, recut_pages, write_pages
from jaxserve.ops.rotary import Rotary, rotate_then_write
from jaxserve.ops.xla import XlaDense, XlaRecurrence
from jaxserve.ops.xla.experts import Routes
from jaxserve.ops.xla.top_tokens import SPAN, top_tokens


def padded_head_dim(size: int) -> int:
    """The kernels take a few sizes. Another, such as Phi-3's 96, is padded with zeros."""
    return next((own for own in pallas_kernels.HEAD_DIMS if own >= size), size)


@dataclass(frozen=True)
class PallasAttention:
    name: Literal["mosaic", "triton"]
    interpret: bool = False
    fuses_rope: bool = True

    def kernel_for(self, head_dim: int) -> str:
        return self.name if head_dim <= pallas_kernels.MOSAIC_MAX_HEAD_DIM else "triton"

    def allocate(self, num_pages: int, page: PageShape, dtype: DTypeLike) -> Pages:
        return allocate_pages(
            num_pages, page._replace(head_dim=padded_head_dim(page.head_dim)), dtype
        )

    def recut(self, kv: Pages, num_pages: int, page: PageShape) -> Pages:
        return recut_pages(kv, num_pages, page)

    def write_kv(self, kv: Pages, keys: Array, values: Array, slots: Array) -> Pages:
        return write_pages(kv, _padded(keys, kv), _padded(values, kv), slots)

    def rotate_and_write(
        self,
        kv: Pages,
        queries: Array,
        keys: Array,
        values: Array,
        rotary: Rotary | None,
        slots: Array,
    ) -> tuple[Array, Pages]:
        if not self.fuses_rope or kv.keys.dtype != jnp.bfloat16:
            return rotate_then_write(self, kv, queries, keys, values, rotary, slots)
        heads = _padded(queries, kv), _padded(keys, kv), _padded(values, kv)
        cos, sin = (rotary.cos, rotary.sin) if rotary else (None, None)
        with jax.named_scope("write_kv"):
            rotated, keys, values = pallas_kernels.triton_rope_and_write(
                *heads, cos, sin, kv.keys, kv.values, slots, interpret=self.interpret
            )
        return rotated[..., : queries.shape[2]], Pages(keys, values)

    def attend(
        self, queries: Array, kv: Pages, batch: RaggedBatch, options: AttentionOptions
    ) -> Array:
        is_mosaic = self.kernel_for(size := queries.shape[2]) == "mosaic"
        kernel = pallas_kernels.mosaic_attention if is_mosaic else pallas_kernels.triton_attention
        attended = kernel(
            _padded(queries.astype(jnp.bfloat16), kv),
            kv.keys,
            kv.values,
            batch.page_table,
            batch.kv_lens,
            batch.query_starts,
            kv.scales,
            **options._asdict(),
            interpret=self.interpret,
        )
        return attended[..., :size]


def _padded(heads: Array, kv: Pages) -> Array:
    missing = kv.keys.shape[3] - heads.shape[2]
    return jnp.pad(heads, ((0, 0), (0, 0), (0, missing))) if missing else heads


@dataclass(frozen=True)
class PallasRecurrence(XlaRecurrence):
    """The convolution is XLA's."""

    name: str = "triton"
    interpret: bool = False

    def scan(
        self,
        matrices: Array,
        queries: Array,
        writes: Writes,
        batch: RowBatch,
        is_delta: bool,
        max_drafts: int,
    ) -> tuple[Array, Array]:
        return pallas_kernels.triton_recurrence(
            matrices,
            queries,
            *writes,
            jnp.stack(batch, axis=1),
            is_delta=is_delta,
            most_short=1 + max_drafts,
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
        if weight.format == FLOATS or not self.multiplies:
            return super().matmul(x, weight, float32_result)
        dtype = jnp.float32 if float32_result else weight.dtype
        scales, groups = _scales_and_groups(weight)
        return pallas_kernels.triton_matmul(
            x.astype(weight.dtype),
            weight.data,
            scales,
            groups=groups,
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
        if not self.multiplies:
            return super().tiled_matmul(tiles, weights, routes)
        scales, groups = _scales_and_groups(weights)
        return pallas_kernels.triton_expert_matmul(
            tiles,
            weights.data,
            scales,
            routes.experts,
            routes.num_tiles,
            groups=groups,
            interpret=self.interpret,
        )


def _scales_and_groups(weight: PackedWeight) -> tuple[Array | None, pallas_kernels.Groups | None]:
    return weight.scales if isinstance(weight.format, Grouped) else (weight.scales, None)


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
