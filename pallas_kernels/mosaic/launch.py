"""One attention call is up to three launches that fill disjoint rows of one output.

- Prefill takes the requests that have more queries than a warpgroup holds.
- Decode takes the others, and splits the keys of long ones among blocks.
- Merge joins the pieces of those.

Which requests a batch holds is data, so a launch may find no work.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic import merge
from pallas_kernels.mosaic.block import Arrays, Partials, Plan, Pool
from pallas_kernels.mosaic.flash import run_tiles
from pallas_kernels.problem import Operands, Problem
from pallas_kernels.tuning import ROWS, MosaicTuning
from pallas_kernels.work_list import (
    WorkList,
    cut_keys,
    cut_queries,
    list_splits,
    list_tiles,
    short_requests,
)

_H100_MULTIPROCESSORS = 132
_INTERPRETED_BLOCKS = 3  # The interpreter spends as long on starting a block as on a step.


@partial(jax.jit, static_argnums=(1, 2, 3))
def attend(operands: Operands, problem: Problem, tuning: MosaicTuning, interpret: bool) -> Array:
    for tiling in (tuning.prefill, tuning.decode):
        if not tiling.fits(problem.head_dim, quantised=problem.quantised):
            raise ValueError(f"{tiling} overflows shared memory at head size {problem.head_dim}")
    blocks = tuning.blocks or (_INTERPRETED_BLOCKS if interpret else _multiprocessors())
    decode = Plan(problem, tuning.decode, blocks, interpret)
    prefill = Plan(problem, tuning.prefill, blocks, interpret)

    out = jax.new_ref(lax.empty(operands.q.shape, operands.q.dtype))
    if problem.tokens > decode.tile_tokens:
        _prefill(prefill, operands, out, longer_than=decode.tile_tokens)
    _decode(decode, operands, out, tuning)
    return jax.freeze(out)


def _prefill(plan: Plan, operands: Operands, out: jax.Ref, *, longer_than: int) -> None:
    lengths = operands.kv_lens, operands.query_starts
    tiles = cut_queries(plan.problem, *lengths, plan.tile_tokens, longer_than=longer_than)
    run_tiles(plan, _arrays(operands, list_tiles(tiles)), out, name="mosaic_attention_prefill")


def _decode(plan: Plan, operands: Operands, out: jax.Ref, tuning: MosaicTuning) -> None:
    problem = plan.problem
    shares = max(plan.blocks * tuning.pieces_per_block // problem.kv_heads, 1)
    tiles, splits = cut_keys(
        short_requests(problem, operands.kv_lens, operands.query_starts, plan.tile_tokens),
        step_keys=plan.tiling.keys,
        shares=shares,
        min_keys=tuning.min_piece_keys,
        max_pieces=merge.MAX_PIECES,
    )
    # Merge loads MAX_PIECES from a request's first piece, however few it has.
    pieces = 2 * shares + merge.MAX_PIECES
    partial_types = Partials(
        out=jax.ShapeDtypeStruct((pieces * plan.tile_tokens, *out.shape[1:]), out.dtype),
        log2_normalizer=jax.ShapeDtypeStruct((pieces, problem.kv_heads * ROWS), jnp.float32),
    )
    arrays = _arrays(operands, list_tiles(tiles))
    partials = run_tiles(plan, arrays, out, partial_types, name="mosaic_attention_decode")
    merge.merge_pieces(plan, list_splits(splits), partials, out)


def _arrays(operands: Operands, work: WorkList) -> Arrays:
    pages, page_size, _, _ = operands.k_pages.shape
    k_scales, v_scales = map(jnp.ravel, operands.kv_scales) if operands.kv_scales else (None, None)
    k = Pool(operands.k_pages.reshape(pages * page_size, -1), k_scales)
    v = Pool(operands.v_pages.reshape(pages * page_size, -1), v_scales)
    return Arrays(work, operands.page_table, operands.q, k, v)


def _multiprocessors() -> int:
    """Of this machine's card, or of an H100 when compiling for one from elsewhere."""
    device = jax.local_devices()[0]
    return device.core_count if device.platform == "gpu" else _H100_MULTIPROCESSORS
