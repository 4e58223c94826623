# Types are checked against jax 0.10.2, whose `plgpu.load` has another signature.
# mypy: disable-error-code="call-arg"
"""The warpgroup that turns quantised pages into bfloat16, from shared memory to shared memory.

It stands between the producer and the consumers, which see the same rings as without it. Stale
codes and scales may give NaN, just as stale bfloat16 pages may hold it.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.block import Job, Plan, Ring, Shared, for_each_job
from pallas_kernels.softmax import along_rows
from pallas_kernels.work_list import WorkList

_SIDE = 64  # Of the squares that pass through the registers, one at a time.
# A thread holds runs of 8 values, so that it reads 8 bytes at once and writes 16.
_RUNS = plgpu.Layout.SMEM_GMEM_COPY((_SIDE, _SIDE), jnp.bfloat16, swizzle=128)


@dataclass(frozen=True)
class Widener:
    plan: Plan
    shared: Shared

    def run(self, work: WorkList) -> None:
        for codes in self.shared.codes:
            codes.free_every_slot()
        for_each_job(self.plan, work, self._widen_job)
        for wide in (self.shared.k, self.shared.v):
            wide.await_every_slot()

    def _widen_job(self, job: Job) -> None:
        @pl.loop(0, job.steps)
        def _(step: Array) -> None:
            for codes, wide in zip(self.shared.codes, (self.shared.k, self.shared.v), strict=True):
                self._widen(codes, job.slot(step, codes), wide, job.slot(step, wide))

    def _widen(self, codes: Ring, source: Array, wide: Ring, target: Array) -> None:
        plgpu.barrier_wait(codes.filled.at[source])
        plgpu.barrier_wait(wide.freed.at[target])
        for row in range(0, self.plan.tiling.keys, _SIDE):
            rows = pl.ds(row, _SIDE)
            for column in range(0, self.plan.problem.head_dim, _SIDE):
                columns = pl.ds(column, _SIDE)
                square = plgpu.load(codes.slots.at[source, rows, columns], layout=_RUNS)
                if codes.scales is None:
                    square = square.astype(jnp.float32)
                else:
                    scales = codes.scales.at[source, rows]
                    scales = plgpu.load(scales, layout=_RUNS.reduce(1), optimized=False)
                    # By way of bfloat16, which is exact, and for which Mosaic has a fast path.
                    square = square.astype(jnp.bfloat16) * along_rows(scales, square)
                wide.slots[target, rows, columns] = square.astype(jnp.bfloat16)
        # Orders the writes before the consumers' `wgmma`, and the reads before the next copy.
        plgpu.commit_smem()
        plgpu.barrier_arrive(wide.filled.at[target])
        plgpu.barrier_arrive(codes.freed.at[source])
