"""The attention problems that have targets, and random operands for them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxserve.ops.interface import PageShape, RaggedBatch
from jaxserve.ops.pages import Pages, allocate_pages, write_pages


class Workload(NamedTuple):
    requests: int
    queries: int
    """Of each request: 1 for a decode, or `keys` for a causal prefill."""
    keys: int
    heads: int = 32
    page: PageShape = PageShape(16, 8, 128)
    layers: int = 8
    """One launch attends this many, each with its own KV, which then can't stay in the cache."""
    stored_as: DTypeLike = jnp.bfloat16
    window: int | None = None
    """This and `stored_as` apply to the pages, and not to the rivals' dense operands."""

    @property
    def is_decode(self) -> bool:
        return self.queries == 1

    @property
    def name(self) -> str:
        return f"{'decode' if self.is_decode else 'prefill'} {self.requests} x {self.keys}"

    @property
    def kv_bytes(self) -> int:
        """Of one layer: keys and values, of two bytes each."""
        return 4 * self.requests * self.keys * self.page.kv_heads * self.page.head_dim

    @property
    def causal_flops(self) -> int:
        """Of one layer's two matmuls, less the masked half."""
        return 2 * self.requests * self.queries * self.keys * self.heads * self.page.head_dim


WORKLOADS = [Workload(64, 1, 2048), Workload(1, 1, 32768), Workload(1, 8192, 8192)]
TOY_WORKLOADS = [
    Workload(*sizes, 2, PageShape(16, 1, 64), 1) for sizes in ((2, 1, 32), (1, 16, 16))
]


class Operands(NamedTuple):
    """The same layers twice: dense for the rivals, and in shuffled pages for our kernels."""

    dense: list[tuple[Array, Array, Array]]  # queries, keys and values, as [S, tokens, heads, D]
    paged: list[tuple[Array, Pages]]
    batch: RaggedBatch


def random_operands(work: Workload) -> Operands:
    num_pages = work.requests * work.keys // work.page.tokens
    table = np.random.default_rng(0).permutation(num_pages).astype(np.int32)
    slots = (table[:, None] * work.page.tokens + np.arange(work.page.tokens)).ravel()

    @jax.jit
    def layer(seed: int, slots: Array) -> tuple:
        query_shape = work.requests, work.queries, work.heads, work.page.head_dim
        kv_shape = work.requests, work.keys, *work.page[1:]
        seeds = jax.random.split(jax.random.key(seed), 3)
        q, k, v = (
            jax.random.normal(key, shape).astype(jnp.bfloat16)
            for key, shape in zip(seeds, (query_shape, kv_shape, kv_shape), strict=True)
        )
        keys, values = (x.reshape(-1, *work.page[1:]) for x in (k, v))
        pages = write_pages(
            allocate_pages(num_pages, work.page, work.stored_as), keys, values, slots
        )
        return (q, k, v), (q.reshape(-1, *query_shape[2:]), pages)

    dense, paged = zip(*(layer(i, slots) for i in range(work.layers)), strict=True)
    batch = RaggedBatch(
        jnp.asarray(table.reshape(work.requests, -1)),
        jnp.asarray(np.full(work.requests, work.keys, np.int32)),
        jnp.asarray(np.arange(work.requests + 1, dtype=np.int32) * work.queries),
    )
    return Operands(list(dense), list(paged), batch)
