"""Ragged paged attention whose cost follows the real lengths.

The work is cut into items of (a tile of one request's queries) x (a chunk of its keys). A loop
with a run-time trip count takes a few live items at a time, and merges each into its queries'
running softmax. Nothing is padded to the longest request.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.ops.interface import AttentionOptions, PageShape, RaggedBatch
from jaxserve.ops.pages import Pages, allocate_pages, write_pages
from jaxserve.ops.quantize import FP8
from jaxserve.ops.rotary import rotate_then_write

_CHUNK_TOKENS = 128
_MASKED = -1e30
# On the CPU, XLA scatters into narrow floats by converting the whole pool; integers avoid that.
_BITS = {jnp.dtype(jnp.bfloat16): jnp.dtype(jnp.uint16), jnp.dtype(FP8): jnp.dtype(jnp.uint8)}
_FLOATS = {bits: dtype for dtype, bits in _BITS.items()}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class XlaPages:
    """XLA would copy a pool to reshape it. So when one is recut, its page b stays as it is, and
    each run of its heads stands for a page: `b * parts`, and so on."""

    pool: Pages
    page: PageShape = field(metadata={"static": True})
    parts: int = field(default=1, metadata={"static": True})

    @property
    def dtype(self) -> DTypeLike:
        return _FLOATS.get(self.pool.keys.dtype, self.pool.keys.dtype)

    def place(self, pages: Array) -> tuple[Array, Array]:
        """Each one's page in the pool, `[..., 1]`, and its heads there, `[..., heads]`."""
        whole, part = jnp.divmod(pages[..., None], self.parts)
        count = self.pool.keys.shape[2] // self.parts
        return whole, part * count + jnp.arange(count).reshape(*[1] * pages.ndim, -1)

    def read(self, pages: Array) -> list[Array]:
        """Keys and values, each `[..., tokens, the pool's heads for a page, their size]`."""
        pool, (whole, heads) = self.pool, self.place(pages)

        def take(array: Array) -> Array:
            return array[pages] if self.parts == 1 else array[whole, :, heads].swapaxes(-2, -3)

        parts = [take(array).view(self.dtype) for array in (pool.keys, pool.values)]
        if pool.scales is None:
            return parts
        scales = (array[whole, heads].swapaxes(-1, -2)[..., None] for array in pool.scales)
        return [
            codes.astype(jnp.float32) * scale for codes, scale in zip(parts, scales, strict=True)
        ]


@dataclass(frozen=True)
class XlaAttention:
    items_per_pass: int = 8
    name: str = "xla"

    def allocate(self, num_pages: int, page: PageShape, dtype: DTypeLike) -> XlaPages:
        return XlaPages(allocate_pages(num_pages, page, _BITS.get(jnp.dtype(dtype), dtype)), page)

    def recut(self, kv: XlaPages, num_pages: int, page: PageShape) -> XlaPages:
        return XlaPages(kv.pool, page, num_pages // len(kv.pool.keys))

    def write_kv(self, kv: XlaPages, keys: Array, values: Array, slots: Array) -> XlaPages:
        heads = None
        if kv.parts > 1:
            whole, heads = kv.place(slots // kv.page.tokens)
            slots = whole[:, 0] * kv.page.tokens + slots % kv.page.tokens
        keys, values = (x.reshape(len(x), -1, kv.pool.keys.shape[3]) for x in (keys, values))
        return replace(kv, pool=write_pages(kv.pool, keys, values, slots, kv.dtype, heads))

    rotate_and_write = rotate_then_write

    def attend(
        self, queries: Array, kv: XlaPages, batch: RaggedBatch, options: AttentionOptions
    ) -> Array:
        window, causal = options.window, options.causal
        num_tokens, num_heads, head_dim = queries.shape
        page_size, kv_heads, _ = kv.page
        dtype = queries.dtype if kv.pool.keys.itemsize == 1 else kv.dtype
        grouped = queries.astype(dtype).reshape(num_tokens, kv_heads, -1, head_dim)
        pages_per_chunk = -(-_CHUNK_TOKENS // page_size)
        chunk_size = pages_per_chunk * page_size
        # Small buckets are mostly decodes, which fill one row of a tile.
        tile_size = min(max(num_tokens // 16, 1), 32)
        tiles = _query_tiles(batch, num_tokens, tile_size, chunk_size, window, causal)
        item_ends = jnp.cumsum(tiles.num_chunks)
        pass_size = min(self.items_per_pass, 2 * num_tokens)

        def attend_items(index: Array, softmax: _Softmax) -> _Softmax:
            items = index * pass_size + jnp.arange(pass_size)
            owners = _segment_of(items, item_ends)
            tile = _Tiles(*(field[owners] for field in tiles))
            chunk = tile.first_chunk + items - (item_ends[owners] - tile.num_chunks)

            offsets = jnp.arange(tile_size)
            is_live = (offsets < tile.num_queries[:, None]) & (items < item_ends[-1])[:, None]
            tokens = jnp.where(is_live, tile.first_token[:, None] + offsets, num_tokens)
            query_at = (tile.first_position[:, None] + offsets)[:, :, None]
            key_at = chunk[:, None] * chunk_size + jnp.arange(chunk_size)
            is_written = key_at < batch.kv_lens[tile.request, None]
            if window is not None:  # Earlier pages may be another request's by now.
                is_written &= key_at > tile.first_position[:, None] - window
            visible = is_written[:, None]
            if causal:
                visible &= key_at[:, None] <= query_at
            if window is not None:
                visible &= key_at[:, None] > query_at - window

            columns = chunk[:, None] * pages_per_chunk + jnp.arange(pages_per_chunk)
            pages = batch.page_table[tile.request[:, None], columns]
            keys, values = (
                part.reshape(pass_size, chunk_size, kv_heads, head_dim).astype(dtype)
                for part in kv.read(pages)
            )
            # A weight of zero would not stop a stale NaN.
            values = jnp.where(is_written[:, :, None, None], values, 0)

            scores = options.scaled(_einsum("iqhgd,ikhd->iqhgk", grouped[tokens], keys))
            return softmax.merge(tokens, scores, visible[:, :, None, None], values)

        passes = -(-item_ends[-1] // pass_size)
        softmax = lax.fori_loop(
            0, passes, attend_items, _Softmax.start(grouped.shape, options.sinks)
        )
        return softmax.result().reshape(num_tokens, num_heads, head_dim).astype(dtype)


class _Tiles(NamedTuple):
    request: Array
    first_token: Array
    first_position: Array
    num_queries: Array
    first_chunk: Array
    num_chunks: Array


def _query_tiles(
    batch: RaggedBatch,
    num_tokens: int,
    tile_size: int,
    chunk_size: int,
    window: int | None,
    causal: bool,
) -> _Tiles:
    query_lens = jnp.diff(batch.query_starts)
    counts = -(-query_lens // tile_size)
    ends = jnp.cumsum(counts)
    tile = jnp.arange(min(num_tokens, num_tokens // tile_size + len(query_lens)))
    request = _segment_of(tile, ends)
    offset = (tile - (ends - counts)[request]) * tile_size
    num_queries = jnp.clip(query_lens[request] - offset, 0, tile_size)
    position = (batch.kv_lens - query_lens)[request] + offset

    key_end = position + num_queries if causal else batch.kv_lens[request]
    key_start = 0 * position if window is None else jnp.maximum(position - window + 1, 0)
    first_chunk = key_start // chunk_size
    num_chunks = jnp.where(num_queries > 0, -(-key_end // chunk_size) - first_chunk, 0)
    first_token = batch.query_starts[request] + offset
    return _Tiles(request, first_token, position, num_queries, first_chunk, num_chunks)


class _Softmax(NamedTuple):
    """Per (token, KV head, head in group): the softmax-weighted sum over the keys seen so far."""

    peak: Array
    total: Array
    weighted: Array

    @staticmethod
    def start(shape: tuple[int, ...], sinks: Array | None) -> "_Softmax":
        zeros, nothing = jnp.zeros(shape[:-1], jnp.float32), jnp.zeros(shape, jnp.float32)
        if sinks is None:
            return _Softmax(zeros + _MASKED, zeros, nothing)
        return _Softmax(zeros + sinks.reshape(1, *shape[1:3]), zeros + 1, nothing)

    def merge(self, tokens: Array, scores: Array, visible: Array, values: Array) -> "_Softmax":
        """Add some items' scores. Tokens may repeat; those out of range are dropped."""
        scores = jnp.where(visible, scores, _MASKED)
        peak = self.peak.at[tokens].max(scores.max(-1))
        decay = jnp.exp(self.peak[tokens] - peak[tokens])
        weights = jnp.where(visible, jnp.exp(scores - peak[tokens][..., None]), 0)

        def accumulate(old: Array, decay: Array, new: Array) -> Array:
            return old.at[tokens].set(old[tokens] * decay).at[tokens].add(new)

        weighted = _einsum("iqhgk,ikhd->iqhgd", weights.astype(values.dtype), values)
        return _Softmax(
            peak,
            accumulate(self.total, decay, weights.sum(-1)),
            accumulate(self.weighted, decay[..., None], weighted),
        )

    def result(self) -> Array:
        return self.weighted / jnp.maximum(self.total, 1e-30)[..., None]


def _segment_of(indices: Array, ends: Array) -> Array:
    """The segment that holds each index; the last one for indices past the end."""
    return (indices[:, None] >= ends[None, :-1]).sum(axis=1)


def _einsum(spec: str, left: Array, right: Array) -> Array:
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(spec, left, right, precision=lax.Precision.HIGHEST)
