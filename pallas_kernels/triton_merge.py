"""The Triton kernel that joins the pieces of split tiles, each weighted by its normalizer."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.problem import Problem
from pallas_kernels.work_list import Partials, Split, SplitList

MAX_PIECES = 64
"""A tile's pieces are the rows of one matrix, so that all are loaded at once."""


def merge_pieces(
    problem: Problem,
    splits: SplitList,
    partials: Partials,
    out: Array,
    blocks: int,
    interpret: bool,
) -> Array:
    """Fills in the rows of `out`, `[T * q_heads, D]`, that belong to split tiles.

    `partials` are float32 `[pieces, kv_heads, rows, D]` and `[pieces, kv_heads, rows]`.
    """
    return pl.pallas_call(
        partial(_kernel, problem, blocks),
        out_shape=jax.ShapeDtypeStruct(out.shape, out.dtype),
        grid=(blocks,),
        input_output_aliases={0: 0},
        compiler_params=pltriton.CompilerParams(num_warps=4 if problem.head_dim <= 256 else 8),
        interpret=interpret,
        name="triton_attention_merge",
    )(out, splits, partials)


def _kernel(
    problem: Problem, blocks: int, _out: Any, splits: SplitList, partials: Partials, out: Any
) -> None:
    block = pl.program_id(0)
    nth, dim = jnp.arange(MAX_PIECES), jnp.arange(problem.head_dim)

    def merge(split: Split, token: Array, q_head: Array) -> None:
        head, row = q_head // problem.group, token * problem.group + q_head % problem.group
        exists, piece = nth < split.pieces, split.first_piece + nth
        logs = pltriton.load(
            partials.log2_normalizer.at[piece, head, row], mask=exists, other=-jnp.inf
        )
        vectors = pltriton.load(
            partials.out.at[piece[:, None], head, row, dim[None, :]],
            mask=jnp.broadcast_to(exists[:, None], (MAX_PIECES, problem.head_dim)),
            other=0.0,
        )
        weights = jnp.exp2(logs - logs.max())
        merged = (vectors * weights[:, None]).sum(axis=0) / weights.sum()
        out[(split.first_token + token) * problem.q_heads + q_head, dim] = merged.astype(out.dtype)

    def run_job(deal: Array, _: None) -> None:
        splits.run_job(deal * blocks + block, problem.q_heads, merge)

    deals = (splits.num_jobs(problem.q_heads) - block + blocks - 1) // blocks
    lax.fori_loop(0, deals, run_job, None)
