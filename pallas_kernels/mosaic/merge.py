"""The kernel that joins the pieces of split requests, each weighted by its softmax's normalizer."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.block import Plan, Ref
from pallas_kernels.mosaic.primitives import MATRIX, PER_ROW, iota, kernel, store
from pallas_kernels.softmax import along_rows
from pallas_kernels.tuning import ROWS
from pallas_kernels.work_list import Partials, Split, SplitList

MAX_PIECES = ROWS
"""A request's pieces are the rows of one matrix, so that all are loaded at once."""


def merge_pieces(plan: Plan, splits: SplitList, partials: Partials, out: jax.Ref) -> None:
    """`partials` are `[pieces * consumer_tokens, q_heads, D]` and `[pieces, kv_heads * ROWS]`."""
    q_heads = plan.problem.q_heads

    def body(splits: SplitList, partials: Partials) -> None:
        @pl.loop(lax.axis_index("block"), splits.num_jobs(q_heads), step=lax.axis_size("block"))
        def _(job: Array) -> None:
            splits.run_job(job, q_heads, partial(_merge_vector, plan, partials, out))

    by_piece = partials.out.reshape(-1, plan.consumer_tokens, *out.shape[1:])
    kernel(
        body,
        name="mosaic_attention_merge",
        interpret=plan.interpret,
        grid=(min(2 * plan.blocks, plan.problem.tokens * q_heads),),
        grid_names=("block",),
    )(splits, partials._replace(out=by_piece))


def _merge_vector(
    plan: Plan, partials: Partials, out: Ref, split: Split, token: Array, q_head: Array
) -> None:
    group = plan.problem.group
    pieces = pl.ds(split.first_piece, MAX_PIECES)
    row = lax.div(q_head, group) * ROWS + token * group + lax.rem(q_head, group)
    vectors = plgpu.load(partials.out.at[pieces, token, q_head], layout=MATRIX, optimized=False)
    logs = plgpu.load(partials.log2_normalizer.at[pieces, row], layout=PER_ROW, optimized=False)

    # The rows past this request's pieces are another's, or were never written.
    piece = plgpu.broadcasted_iota(jnp.int32, logs.shape, 0, layout=PER_ROW)
    logs = jnp.where(piece < split.pieces, logs, -jnp.inf)
    weights = jnp.exp2(logs - logs.max())
    weighted = along_rows(weights / weights.sum(), vectors) * vectors.astype(jnp.float32)
    merged = jnp.where(iota(vectors.shape, 0) < split.pieces, weighted, 0).sum(axis=0)
    store(out.at[split.first_token + token, q_head], merged.astype(out.dtype))
