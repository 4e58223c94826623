"""The warpgroup that copies queries and pages to shared memory, ahead of the consumers."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.block import (
    Arrays,
    Job,
    Plan,
    Pool,
    Ring,
    Shared,
    for_each_job,
    query_heads,
    token_rows,
)


@dataclass(frozen=True)
class Producer:
    plan: Plan
    arrays: Arrays
    shared: Shared

    def run(self) -> None:
        for_each_job(self.plan, self.arrays.work, self._fetch_job)
        for ring in (self.shared.q, *self.shared.pages):
            ring.await_every_slot()

    def _fetch_job(self, job: Job) -> None:
        for consumer in range(self.plan.tiling.consumers):
            self._fetch_queries(job, consumer)
        pl.loop(0, job.steps)(partial(self._fetch_step, job))

    def _fetch_queries(self, job: Job, consumer: int) -> None:
        """A barrier expects a fixed number of copies, so a short tile repeats its last token."""
        ring, count, tile = self.shared.q, self.plan.consumer_tokens, job.tile
        plgpu.barrier_wait(ring.freed.at[consumer])

        @pl.loop(0, count)
        def _(nth: Array) -> None:
            token = tile.first_token + jnp.minimum(consumer * count + nth, tile.tokens - 1)
            source = self.arrays.q.at[token, query_heads(self.plan, job)]
            target = ring.slots.at[consumer, token_rows(self.plan, nth)]
            plgpu.copy_gmem_to_smem(source, target, ring.filled.at[consumer])

    def _fetch_step(self, job: Job, step: Array) -> None:
        pages = self._look_up_pages(job, step)
        for pool, ring in zip((self.arrays.k, self.arrays.v), self.shared.pages, strict=True):
            self._fetch_pages(pool, pages, job.head, ring, job.slot(step, ring))

    def _look_up_pages(self, job: Job, step: Array) -> list[Array]:
        """A short step repeats the tile's last page: the table's next entries may be wild."""
        page_size = self.plan.problem.page_size
        first = lax.div(job.first_key(step, self.plan.tiling), page_size)
        last = lax.div(job.tile.kv_end - 1, page_size)
        return [
            self.arrays.page_table[job.tile.request, jnp.minimum(first + i, last)]
            for i in range(self.plan.step_pages)
        ]

    def _fetch_pages(
        self, pool: Pool, pages: list[Array], head: Array, ring: Ring, slot: Array
    ) -> None:
        page_size, head_dim = self.plan.problem.page_size, self.plan.problem.head_dim
        plgpu.barrier_wait(ring.freed.at[slot])
        for i, page in enumerate(pages):
            rows, tokens = pl.ds(i * page_size, page_size), pl.ds(page * page_size, page_size)
            source = pool.vectors.at[tokens, pl.ds(head * head_dim, head_dim)]
            plgpu.copy_gmem_to_smem(source, ring.slots.at[slot, rows], ring.filled.at[slot])
            if pool.scales is not None and ring.scales is not None:
                heads = pool.scales.shape[0] // pool.vectors.shape[0]
                first = (page * heads + head) * page_size
                # The promise selects a plain bulk copy. A tensor copy's target must be aligned to
                # 128 bytes, and a page's scales may take only 64.
                plgpu.copy_gmem_to_smem(
                    pool.scales.at[pl.ds(first, page_size)],
                    ring.scales.at[slot, rows],
                    ring.filled.at[slot],
                    oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )
