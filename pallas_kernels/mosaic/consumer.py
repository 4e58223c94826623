"""A warpgroup that attends 64 query rows to the keys that the producer brings.

Two consumers take turns on the tensor cores, so that the softmax of each hides behind the matrix
products of the other:

    consumer 0   QK | softmax | PV QK   | softmax | PV QK
    consumer 1      | QK      | softmax | PV QK   | softmax
"""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import primitives
from pallas_kernels.mosaic.block import (
    Job,
    Plan,
    Ref,
    Shared,
    for_each_job,
    query_heads,
    token_rows,
)
from pallas_kernels.mosaic.primitives import MATRIX, PER_ROW, full, iota
from pallas_kernels.softmax import NO_SCORE, Softmax, along_rows
from pallas_kernels.tuning import ROWS
from pallas_kernels.work_list import WHOLE, Partials, WorkList

Running = tuple[Array, Softmax]
"""The sum of weighted values so far, and the softmax of those weights."""


@dataclass(frozen=True)
class Consumer:
    plan: Plan
    index: Array
    shared: Shared
    sinks: Ref | None
    out: Ref
    partials: Partials

    def run(self, work: WorkList) -> None:
        self._free_every_slot()
        # The last consumer hands the first its first turn, and the first takes the one left over.
        pl.when(self.index == self.plan.tiling.consumers - 1)(self._pass_turn)
        for_each_job(self.plan, work, self._attend)
        pl.when(self.index == 0)(self._take_turn)
        plgpu.wait_smem_to_gmem(0)

    def _free_every_slot(self) -> None:
        plgpu.barrier_arrive(self.shared.q.freed.at[self.index])
        self.shared.k.free_every_slot()
        self.shared.v.free_every_slot()

    def _take_turn(self) -> None:
        if self.plan.tiling.consumers > 1:
            plgpu.barrier_wait(self.shared.turns.at[self.index])

    def _pass_turn(self) -> None:
        if self.plan.tiling.consumers > 1:
            plgpu.barrier_arrive(self.shared.turns.at[1 - self.index])

    def _attend(self, job: Job) -> None:
        queries = self._take_queries()
        start = full(queries.shape, 0, MATRIX), self._first_softmax(job)
        self._take_turn()
        weighted, softmax = lax.fori_loop(0, job.steps, partial(self._step, job, queries), start)
        self._pass_turn()
        self._write(job, weighted, softmax)

    def _first_softmax(self, job: Job) -> Softmax:
        nothing = Softmax(full((ROWS,), NO_SCORE, PER_ROW), full((ROWS,), 0, PER_ROW))
        if self.sinks is None:
            return nothing
        own = self.sinks.at[pl.ds(job.head * ROWS, ROWS)]
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)
        first = job.tile.position + self.index * self.plan.consumer_tokens
        is_counted = job.tile.has_key(first + lax.div(row, self.plan.problem.group))
        return nothing.with_sinks(plgpu.load(own, layout=PER_ROW, optimized=False), is_counted)

    def _take_queries(self) -> Array:
        ring = self.shared.q
        plgpu.barrier_wait(ring.filled.at[self.index])
        queries = plgpu.load(ring.slots.at[self.index], layout=MATRIX, optimized=False)
        plgpu.commit_smem()  # Orders this read before the copy that refills the slot.
        plgpu.barrier_arrive(ring.freed.at[self.index])
        return queries

    def _step(self, job: Job, queries: Array, step: Array, running: Running) -> Running:
        """Starts and ends holding the turn. Each product is complete before its slot is freed."""
        weighted, softmax = running
        k, v, plan = self.shared.k, self.shared.v, self.plan
        slot, first_key = job.slot(step, k), job.first_key(step, plan.tiling)

        plgpu.barrier_wait(k.filled.at[slot])
        keys = k.slots.at[slot].transpose((1, 0))
        scores = primitives.matmul(
            queries, keys, meanwhile=self._pass_turn, interpret=plan.interpret
        )
        plgpu.barrier_arrive(k.freed.at[slot])

        scores = self._mask_at_edges(job, first_key, plan.problem.capped(scores))
        softmax, weights, decay = softmax.absorb(scores, plan.problem.log2_scale)
        weights, weighted = weights.astype(queries.dtype), weighted * along_rows(decay, weighted)
        # Keeps the compiler from sinking the softmax into the turn.
        weights, weighted, softmax = lax.optimization_barrier((weights, weighted, softmax))

        plgpu.barrier_wait(v.filled.at[slot])
        self._clear_stale_values(v.slots.at[slot], job.tile.kv_end - first_key)
        self._take_turn()
        weighted = primitives.matmul_add(
            weighted, weights, v.slots.at[slot], interpret=plan.interpret
        )
        plgpu.barrier_arrive(v.freed.at[slot])
        return weighted, softmax

    def _mask_at_edges(self, job: Job, first_key: Array, scores: Array) -> Array:
        problem, tile = self.plan.problem, job.tile
        position = tile.position + self.index * self.plan.consumer_tokens
        all_see_before = position + 1 if problem.causal else tile.kv_end
        at_edge = first_key + self.plan.tiling.keys > all_see_before
        if problem.window is not None:
            at_edge |= first_key < position + self.plan.consumer_tokens - problem.window

        def mask() -> Array:
            token = lax.div(iota(scores.shape, 0), problem.group)
            # Without the barrier, every column's index holds a register for the whole kernel.
            column = lax.optimization_barrier(iota(scores.shape, 1))
            visible = problem.visible(position - first_key + token, column, tile.kv_end - first_key)
            return jnp.where(visible, scores, -jnp.inf)

        return lax.cond(at_edge, mask, lambda: scores)

    def _clear_stale_values(self, values: Ref, live: Array) -> None:
        """Zero the rows from `live` on if they end a page, since a weight of 0 keeps a NaN.

        The first consumer does it for both: the second's turn at these values comes after its own.
        """
        keys, problem = self.plan.tiling.keys, self.plan.problem

        @pl.when((self.index == 0) & (live < keys) & (lax.rem(live, problem.page_size) != 0))
        def _() -> None:
            @pl.loop(lax.div(live, ROWS), keys // ROWS)
            def _(band: Array) -> None:
                for column in range(0, problem.head_dim, 64):
                    square = values.at[pl.ds(band * ROWS, ROWS), pl.ds(column, 64)]
                    old = plgpu.load(square, layout=MATRIX)
                    square[...] = jnp.where(iota(old.shape, 0) < live - band * ROWS, old, 0)

            plgpu.commit_smem()

    def _write(self, job: Job, weighted: Array, softmax: Softmax) -> None:
        tile, count = job.tile, self.plan.consumer_tokens
        result = softmax.normalize(weighted).astype(self.out.dtype)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # for the previous job's rows to leave
        primitives.store(self.shared.out.at[self.index], result)
        plgpu.commit_smem()
        tokens = jnp.clip(tile.tokens - self.index * count, 0, count)

        @pl.when(tile.piece == WHOLE)
        def _() -> None:
            self._send(job, self.out, tile.first_token + self.index * count, tokens)

        @pl.when(tile.piece != WHOLE)
        def _() -> None:
            # Selected and not multiplied: the product would hold a register through the main loop.
            piece = self.plan.piece_of(0, tile.piece)
            for other in range(1, self.plan.tiling.consumers):
                piece = jnp.where(self.index == other, self.plan.piece_of(other, tile.piece), piece)
            self._send(job, self.partials.out, piece * count, tokens)
            target = self.partials.log2_normalizer.at[piece, pl.ds(job.head * ROWS, ROWS)]
            primitives.store(target, softmax.log2_normalizer())

    def _send(self, job: Job, target: Ref, first_token: Array, tokens: Array) -> None:
        """A copy's size is static, and the next rows are another request's: go token by token."""

        @pl.loop(0, tokens)
        def _(nth: Array) -> None:
            plgpu.copy_smem_to_gmem(
                self.shared.out.at[self.index, token_rows(self.plan, nth)],
                target.at[first_token + nth, query_heads(self.plan, job)],
            )
