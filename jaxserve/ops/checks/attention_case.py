"""Random attention problems with known answers, for the start-up check, tests and benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.interface import AttentionOps, AttentionOptions, LayerKV, PageShape, RaggedBatch

_WILD_PAGE = 10**6


@dataclass(frozen=True)
class AttentionCase:
    """Pages are shuffled, and all that a backend must ignore is NaN or out of range."""

    queries: np.ndarray  # [T, heads, D]
    keys: np.ndarray  # [pages, page size, kv_heads, D]
    values: np.ndarray
    batch: RaggedBatch
    stored_as: DTypeLike | None = None
    """A quantised type for the pool, in place of the keys' own."""

    @staticmethod
    def random(
        query_lens: Sequence[int],
        kv_lens: Sequence[int],
        num_heads: int,
        page: PageShape,
        dtype: DTypeLike = jnp.bfloat16,
        padding: int = 3,
        stored_as: DTypeLike | None = None,
    ) -> "AttentionCase":
        rng = np.random.default_rng(0)
        counts = [-(-length // page.tokens) for length in kv_lens]
        num_pages = sum(counts) + 1
        free_pages = iter(rng.permutation(num_pages))
        table = np.full((len(counts) + padding, max(counts) + padding), _WILD_PAGE, np.int32)
        is_written = np.zeros((num_pages, page.tokens), bool)
        for row, count, length in zip(table, counts, kv_lens, strict=False):
            row[:count] = [next(free_pages) for _ in range(count)]
            is_written[row[:count]] = (np.arange(count * page.tokens) < length).reshape(count, -1)

        def normal(is_live: np.ndarray, heads: int) -> np.ndarray:
            data = rng.standard_normal((*is_live.shape, heads, page.head_dim), np.float32)
            data[~is_live] = np.nan
            return data.astype(dtype)

        num_queries = sum(query_lens)
        batch = RaggedBatch(
            jnp.asarray(table),
            jnp.array([*kv_lens, *[0] * padding], jnp.int32),
            jnp.array(np.cumsum([0, *query_lens, *[0] * padding]), jnp.int32),
        )
        return AttentionCase(
            normal(np.arange(num_queries + padding) < num_queries, num_heads),
            normal(is_written, page.kv_heads),
            normal(is_written, page.kv_heads),
            batch,
            stored_as,
        )

    @property
    def scale(self) -> float:
        return float(self.queries.shape[-1] ** -0.5)

    def stored_by(self, backend: AttentionOps) -> LayerKV:
        num_pages, *page = self.keys.shape
        keys, values = (pool.reshape(-1, *page[1:]) for pool in (self.keys, self.values))

        @jax.jit
        def store(keys: Array, values: Array) -> LayerKV:
            kv = backend.allocate(num_pages, PageShape(*page), self.stored_as or keys.dtype)
            return backend.write_kv(kv, keys, values, jnp.arange(len(keys), dtype=jnp.int32))

        return store(keys, values)

    def run(self, backend: AttentionOps, **options: Any) -> np.ndarray:
        """The backend's answer for the live queries, with these `AttentionOptions`."""
        attend = jax.jit(partial(backend.attend, options=AttentionOptions(self.scale, **options)))
        result = np.asarray(attend(self.queries, self.stored_by(backend), self.batch))
        return result[: int(self.batch.query_starts[-1])].astype(np.float64)

    def expected(self, **options: Any) -> np.ndarray:
        """Dense attention in float64, one request at a time."""
        _, window, causal, soft_cap, sinks = AttentionOptions(self.scale, **options)
        spare = 0 if sinks is None else np.exp(np.asarray(sinks, float))[:, None, None]
        table, kv_lens, starts = (np.asarray(field) for field in self.batch)
        page_size, kv_heads = self.keys.shape[1:3]
        group = self.queries.shape[1] // kv_heads
        pools, results = [self._rounded(pool) for pool in (self.keys, self.values)], []
        for pages, length, start, end in zip(table, kv_lens, starts, starts[1:], strict=False):
            if start == end:
                continue
            key_at = np.arange(length)
            query_at = key_at[start - end :, None]
            keys, values = (
                pool[pages[key_at // page_size], key_at % page_size].astype(float).repeat(group, 1)
                for pool in pools
            )
            queries = self.queries[start:end].astype(float)
            scores = self.scale * np.einsum("qhd,khd->hqk", queries, keys, optimize=True)
            scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
            is_hidden = (causal & (key_at > query_at)) | (key_at <= query_at - (window or length))
            weights = np.where(is_hidden, 0, np.exp(scores))
            weights /= weights.sum(axis=-1, keepdims=True) + spare
            results.append(np.einsum("hqk,khd->qhd", weights, values, optimize=True))
        return np.concatenate(results)

    def _rounded(self, pool: np.ndarray) -> np.ndarray:
        if self.stored_as != np.int8:
            return pool.astype(self.stored_as or pool.dtype)
        pool = pool.astype(np.float32)
        scales = np.abs(pool).max(axis=-1, keepdims=True) / 127
        return np.round(pool / scales) * scales
