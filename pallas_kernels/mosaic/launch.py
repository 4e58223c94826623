"""One attention call is up to three launches that fill disjoint rows of one output.

- Prefill takes the requests that have more queries than a warpgroup holds.
- Decode takes the others.
- Merge joins the pieces of long tiles, whose keys those two split where blocks would sit idle.

Which requests a batch holds is data, so a launch may find no work.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic import merge
from pallas_kernels.mosaic.block import Arrays, Plan, Pool
from pallas_kernels.mosaic.flash import run_tiles
from pallas_kernels.problem import Operands, Problem
from pallas_kernels.tuning import ROWS, MosaicTuning
from pallas_kernels.work_list import (
    Partials,
    Split,
    Tile,
    WorkList,
    cut_keys,
    cut_queries,
    list_splits,
    list_tiles,
    short_requests,
)

_KEYS_PER_TOKEN = 16  # Attending to about this many takes a block as long as merging a token.


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def attend(
    operands: Operands,
    sinks: Array | None,
    problem: Problem,
    tuning: MosaicTuning,
    blocks: int,
    interpret: bool,
) -> Array:
    for tiling in (tuning.prefill, tuning.decode):
        if not tiling.fits(problem.head_dim, quantised=problem.quantised):
            raise ValueError(f"{tiling} overflows shared memory at head size {problem.head_dim}")
    shares = max(blocks * tuning.pieces_per_block // problem.kv_heads, 1)
    decode = Plan(problem, tuning.decode, blocks, interpret, shares, first_piece=0)
    prefill = Plan(problem, tuning.prefill, blocks, interpret, shares, decode.end_piece)
    has_prefill = problem.tokens > decode.tile_tokens

    sinks = None if sinks is None else problem.sinks_by_row(sinks, ROWS).ravel()
    out = jax.new_ref(lax.empty(operands.q.shape, operands.q.dtype))
    partials = _empty_partials(prefill if has_prefill else decode)

    def launch(name: str, plan: Plan, whole: Tile, keys_per_token: int = 0) -> list[Split]:
        tiles, splits = cut_keys(
            whole,
            step_keys=plan.tiling.keys,
            shares=shares,
            min_keys=tuning.min_piece_keys,
            max_pieces=merge.MAX_PIECES,
            keys_per_token=keys_per_token,
        )
        arrays = _arrays(operands, sinks, list_tiles(tiles))
        run_tiles(plan, arrays, out, partials, name=f"mosaic_attention_{name}")
        return [_share_of(plan, consumer, splits) for consumer in range(plan.tiling.consumers)]

    lengths, splits = (operands.kv_lens, operands.query_starts), []
    if has_prefill:
        long = cut_queries(problem, *lengths, prefill.tile_tokens, longer_than=decode.tile_tokens)
        splits += launch("prefill", prefill, long, _KEYS_PER_TOKEN)
    splits += launch("decode", decode, short_requests(problem, *lengths, decode.tile_tokens))

    joined = jax.tree.map(lambda *columns: jnp.concatenate(columns), *splits)
    merge.merge_pieces(decode, list_splits(joined), jax.tree.map(jax.freeze, partials), out)
    return jax.freeze(out)


def _empty_partials(last: Plan) -> Partials:
    # Merge loads MAX_PIECES from a tile's first piece, however few it has.
    problem, pieces = last.problem, last.end_piece + merge.MAX_PIECES
    vectors = pieces * last.consumer_tokens, problem.q_heads, problem.head_dim
    return Partials(
        out=jax.new_ref(lax.empty(vectors, jnp.bfloat16)),
        log2_normalizer=jax.new_ref(lax.empty((pieces, problem.kv_heads * ROWS), jnp.float32)),
    )


def _share_of(plan: Plan, consumer: int, splits: Split) -> Split:
    """Each consumer's tokens of a split tile are merged on their own."""
    before = consumer * plan.consumer_tokens
    tokens = jnp.clip(splits.tokens - before, 0, plan.consumer_tokens)
    return Split(
        first_token=splits.first_token + before,
        tokens=tokens,
        first_piece=plan.piece_of(consumer, splits.first_piece),
        pieces=jnp.where(tokens > 0, splits.pieces, 0),
    )


def _arrays(operands: Operands, sinks: Array | None, work: WorkList) -> Arrays:
    pages, page_size, _, _ = operands.k_pages.shape
    k_scales, v_scales = map(jnp.ravel, operands.kv_scales) if operands.kv_scales else (None, None)
    k = Pool(operands.k_pages.reshape(pages * page_size, -1), k_scales)
    v = Pool(operands.v_pages.reshape(pages * page_size, -1), v_scales)
    return Arrays(work, operands.page_table, operands.q, k, v, sinks)
