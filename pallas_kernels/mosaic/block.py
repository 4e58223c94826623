"""What the warpgroups of a block share: their plan, their memory, and the order of their work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.problem import Problem
from pallas_kernels.tuning import ROWS, Tiling
from pallas_kernels.work_list import Tile, WorkList

Ref = Any
"""GPU memory or a barrier; outside a kernel, the array or type that stands for it."""


@dataclass(frozen=True)
class Plan:
    problem: Problem
    tiling: Tiling
    blocks: int
    interpret: bool

    @property
    def consumer_tokens(self) -> int:
        return self.problem.tokens_in(ROWS)

    @property
    def tile_tokens(self) -> int:
        return self.tiling.consumers * self.consumer_tokens

    @property
    def step_pages(self) -> int:
        return self.tiling.keys // self.problem.page_size


class Arrays(NamedTuple):
    work: WorkList
    page_table: Ref
    q: Ref  # [T, q_heads, D]
    k: Ref  # [P * page, kv_heads * D]
    v: Ref


class Partials(NamedTuple):
    """What each piece of a split request gives."""

    out: Ref  # [pieces * tile_tokens, q_heads, D], normalized over the piece's keys
    log2_normalizer: Ref  # [pieces, kv_heads * ROWS]


class Ring(NamedTuple):
    """Slots of shared memory that the producer fills and the consumers free, in turn."""

    slots: Ref
    filled: Ref
    freed: Ref

    @classmethod
    def of(cls, slots: Ref, *, copies: int, readers: int) -> Self:
        count = slots.shape[0]
        return cls(
            slots,
            filled=plgpu.Barrier(num_arrivals=copies, num_barriers=count),
            freed=plgpu.Barrier(num_arrivals=readers, num_barriers=count),
        )


class Shared(NamedTuple):
    q: Ring  # a slot for each consumer
    k: Ring  # a slot for each stage
    v: Ring
    out: Ref  # a slot for each consumer
    turns: Ref  # for each consumer, its turn on the tensor cores

    @classmethod
    def of(cls, plan: Plan) -> Self:
        tiling, head_dim = plan.tiling, plan.problem.head_dim
        # A copy must start at a tile. For these, Mosaic infers tiles that divide a token's rows.
        rows = plgpu.SMEM((tiling.consumers, ROWS, head_dim), jnp.bfloat16)
        keys = plgpu.SMEM(
            (tiling.stages, tiling.keys, head_dim),
            jnp.bfloat16,
            transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)),  # type: ignore[abstract]
        )
        kv = Ring.of(keys, copies=plan.step_pages, readers=tiling.consumers)
        turns = plgpu.Barrier(num_barriers=tiling.consumers)
        return cls(Ring.of(rows, copies=plan.consumer_tokens, readers=1), kv, kv, rows, turns)


class Job(NamedTuple):
    """One tile, for one KV head."""

    tile: Tile
    head: Array
    steps: Array
    steps_before: Array  # in this block's earlier jobs

    def slot(self, step: Array, tiling: Tiling) -> Array:
        return lax.rem(self.steps_before + step, tiling.stages)

    def first_key(self, step: Array, tiling: Tiling) -> Array:
        return self.tile.kv_start + step * tiling.keys


def for_each_job(plan: Plan, work: WorkList, run: Callable[[Job], None]) -> None:
    """Run this block's jobs. They are dealt heaviest first, to and fro, so that loads stay even."""
    block, blocks, heads = lax.axis_index("block"), lax.axis_size("block"), plan.problem.kv_heads
    jobs = work.used[0] * heads

    def dealt(deal: Array) -> Array:
        return deal * blocks + jnp.where(deal & 1 == 0, block, blocks - 1 - block)

    def run_deal(deal: Array, steps_before: Array) -> Array:
        index = dealt(deal)
        tile = Tile.read(work.table, lax.div(index, heads))
        steps = lax.div(tile.kv_end - tile.kv_start + plan.tiling.keys - 1, plan.tiling.keys)
        run(Job(tile, lax.rem(index, heads), steps, steps_before))
        return steps_before + steps

    full_deals = lax.div(jobs, blocks)
    deals = full_deals + (dealt(full_deals) < jobs).astype(jnp.int32)
    lax.fori_loop(0, deals, run_deal, jnp.int32(0))


def token_rows(plan: Plan, token: Array) -> pl.Slice | slice:
    """Which of a consumer's rows hold its nth token, one for each query head of the group."""
    return pl.ds(token * plan.problem.group, plan.problem.group)


def query_heads(plan: Plan, job: Job) -> pl.Slice | slice:
    return pl.ds(job.head * plan.problem.group, plan.problem.group)
