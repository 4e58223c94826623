"""What the warpgroups of a block share: their plan, their memory, and the order of their work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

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
    shares: int
    """The tiles that hold more than one of this many equal shares of the keys are split."""
    first_piece: int
    """Where this launch's partial results start."""

    @property
    def consumer_pieces(self) -> int:
        """Room for one consumer's partial results. A merge needs each one's side by side."""
        return 2 * self.shares

    @property
    def end_piece(self) -> int:
        return self.first_piece + self.tiling.consumers * self.consumer_pieces

    def piece_of(self, consumer: int, piece: Array) -> Array:
        return self.first_piece + consumer * self.consumer_pieces + piece

    @property
    def consumer_tokens(self) -> int:
        return self.problem.tokens_in(ROWS)

    @property
    def tile_tokens(self) -> int:
        return self.tiling.consumers * self.consumer_tokens

    @property
    def step_pages(self) -> int:
        return self.tiling.keys // self.problem.page_size


class Pool(NamedTuple):
    """All the keys, or all the values."""

    vectors: Ref  # [P * page, kv_heads * D]
    scales: Ref | None  # [P * (kv_heads or more) * page], for int8


class Arrays(NamedTuple):
    work: WorkList
    page_table: Ref
    q: Ref  # [T, q_heads, D]
    k: Pool
    v: Pool
    sinks: Ref | None  # [kv_heads * ROWS]


class Ring(NamedTuple):
    """Slots of shared memory that one warpgroup fills and its readers free, in turn."""

    slots: Ref
    filled: Ref
    freed: Ref
    scales: Ref | None  # one for each row of each slot, if the slots hold int8

    @classmethod
    def of(cls, slots: Ref, *, copies: int, readers: int, scales: Ref | None = None) -> Self:
        count = slots.shape[0]
        return cls(
            slots,
            filled=plgpu.Barrier(num_arrivals=copies, num_barriers=count),
            freed=plgpu.Barrier(num_arrivals=readers, num_barriers=count),
            scales=scales,
        )

    def free_every_slot(self) -> None:
        """Each reader starts with this."""
        for slot in range(self.slots.shape[0]):
            plgpu.barrier_arrive(self.freed.at[slot])

    def await_every_slot(self) -> None:
        """The filler ends with this, as Mosaic wants every completed barrier awaited."""
        for slot in range(self.slots.shape[0]):
            plgpu.barrier_wait(self.freed.at[slot])


class Shared(NamedTuple):
    q: Ring  # a slot for each consumer
    k: Ring  # a slot for each stage
    v: Ring
    codes: tuple[
        Ring, ...
    ]  # of quantised keys and values, which the widener turns into `k` and `v`
    out: Ref  # a slot for each consumer
    turns: Ref  # for each consumer, its turn on the tensor cores

    @classmethod
    def of(cls, plan: Plan) -> Self:
        tiling, problem = plan.tiling, plan.problem
        # A copy must start at a tile. For these, Mosaic infers tiles that divide a token's rows.
        rows = plgpu.SMEM((tiling.consumers, ROWS, problem.head_dim), jnp.bfloat16)
        q = Ring.of(rows, copies=plan.consumer_tokens, readers=1)
        kv = Ring.of(
            _key_slots(plan, tiling.bfloat16_stages(problem.quantised), jnp.bfloat16),
            copies=1 if problem.quantised else plan.step_pages,
            readers=tiling.consumers,
        )
        codes = 2 * (_ring_of_codes(plan),) if problem.quantised else ()
        turns = plgpu.Barrier(num_barriers=tiling.consumers)
        return cls(q, kv, kv, codes, rows, turns)

    @property
    def pages(self) -> tuple[Ring, ...]:
        """Where the producer puts keys and values."""
        return self.codes or (self.k, self.v)


def _ring_of_codes(plan: Plan) -> Ring:
    slots = _key_slots(plan, plan.tiling.stages, plan.problem.page_dtype)
    if plan.problem.page_dtype != jnp.int8:
        return Ring.of(slots, copies=plan.step_pages, readers=1)
    scales = plgpu.SMEM(slots.shape[:2], jnp.float32)
    return Ring.of(slots, copies=2 * plan.step_pages, readers=1, scales=scales)


def _key_slots(plan: Plan, count: int, dtype: DTypeLike) -> Ref:
    swizzle = plgpu.SwizzleTransform(64 * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    transforms = plgpu.TilingTransform((8, 64)), swizzle  # type: ignore[abstract]
    shape = count, plan.tiling.keys, plan.problem.head_dim
    return plgpu.SMEM(shape, dtype, transforms=transforms)


class Job(NamedTuple):
    """One tile, for one KV head."""

    tile: Tile
    head: Array
    steps: Array
    steps_before: Array  # in this block's earlier jobs

    def slot(self, step: Array, ring: Ring) -> Array:
        return lax.rem(self.steps_before + step, ring.slots.shape[0])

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
