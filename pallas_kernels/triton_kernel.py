"""A plain flash attention on Pallas's Triton backend: one block for each tile and KV head.

Where the tiles are too few to fill the card, the long ones split by keys, and a merge follows.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.byte_pairs import as_pairs, widen_pairs
from pallas_kernels.problem import Operands, Problem
from pallas_kernels.softmax import NO_SCORE, Softmax
from pallas_kernels.triton_merge import MAX_PIECES, merge_pieces
from pallas_kernels.tuning import TritonTuning
from pallas_kernels.work_list import (
    WHOLE,
    Partials,
    Tile,
    cut_keys,
    cut_queries,
    list_splits,
    list_tiles,
)

_KEYS_PER_TOKEN = 4  # Attending to about this many takes a block as long as merging a token.
_MERGE_BLOCKS = 4  # For each multiprocessor.


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def attend(
    operands: Operands,
    sinks: Array | None,
    problem: Problem,
    tuning: TritonTuning,
    blocks: int,
    interpret: bool,
) -> Array:
    q, k_pages, v_pages, page_table, kv_lens, query_starts, kv_scales = operands
    rows = max(tuning.rows, pl.next_power_of_2(problem.group))
    shares = max(blocks * tuning.pieces_per_block // problem.kv_heads, 1)
    tiles, splits = cut_keys(
        cut_queries(problem, kv_lens, query_starts, problem.tokens_in(rows)),
        step_keys=tuning.keys,
        shares=shares,
        min_keys=tuning.min_piece_keys,
        max_pieces=MAX_PIECES,
        keys_per_token=_KEYS_PER_TOKEN,
    )
    work = list_tiles(tiles)
    queries, k, v = (array.reshape(-1, problem.head_dim) for array in (q, k_pages, v_pages))
    if problem.quantised:
        k, v = as_pairs(k), as_pairs(v)
    if sinks is not None:
        sinks = problem.sinks_by_row(sinks, rows)
    piece_rows = 2 * shares, problem.kv_heads, rows
    partial_types = Partials(
        out=jax.ShapeDtypeStruct((*piece_rows, problem.head_dim), jnp.float32),
        log2_normalizer=jax.ShapeDtypeStruct(piece_rows, jnp.float32),
    )
    out, partials = pl.pallas_call(
        partial(_kernel, problem, rows, tuning.keys),
        out_shape=(jax.ShapeDtypeStruct(queries.shape, q.dtype), partial_types),
        grid=(len(work.table) * problem.kv_heads,),
        compiler_params=pltriton.CompilerParams(num_warps=tuning.warps, num_stages=tuning.stages),
        interpret=interpret,
        name="triton_attention",
    )(work.table, page_table, queries, k, v, kv_scales or (), sinks)
    merge_blocks = blocks if interpret else _MERGE_BLOCKS * blocks
    out = merge_pieces(problem, list_splits(splits), partials, out, merge_blocks, interpret)
    return out.reshape(q.shape)


def _kernel(
    problem: Problem,
    rows: int,
    step_keys: int,
    tiles: Any,
    page_table: Any,
    q: Any,
    k: Any,
    v: Any,
    kv_scales: tuple[Any, ...],
    sinks: Any,
    out: Any,
    partials: Partials,
) -> None:
    tile = Tile.read(tiles, pl.program_id(0) // problem.kv_heads)
    head = pl.program_id(0) % problem.kv_heads
    row = jnp.arange(rows)[:, None]
    dim = jnp.arange(problem.head_dim)[None, :]

    def read(pool: Any, vector: Array) -> Array:
        stored = pool[vector[:, None], jnp.arange(pool.shape[1])[None, :]]
        return widen_pairs(stored, problem.page_dtype) if problem.quantised else stored

    def step(queries: Array, index: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        weighted, softmax = carry
        key = tile.kv_start + index * step_keys + jnp.arange(step_keys)
        # Keys past the end reread the last one, so that nothing stale is ever loaded.
        source = jnp.minimum(key, tile.kv_end - 1)
        page = page_table[tile.request, source // problem.page_size]
        offset = source % problem.page_size
        vector = (page * problem.page_size + offset) * problem.kv_heads + head
        scores = jnp.dot(queries, read(k, vector).T, preferred_element_type=jnp.float32)
        if kv_scales:
            scores *= kv_scales[0][page, head, offset][None, :]
        visible = problem.visible(tile.position + row // problem.group, key[None, :], tile.kv_end)
        softmax, weights, decay = softmax.absorb(
            jnp.where(visible, problem.capped(scores), -jnp.inf), problem.log2_scale
        )
        if kv_scales:
            weights *= kv_scales[1][page, head, offset][None, :]
        values = read(v, vector)
        update = jnp.dot(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return weighted * decay[:, None] + update, softmax

    @pl.when(tile.tokens > 0)
    def _() -> None:
        token = tile.first_token + row // problem.group
        vector = token * problem.q_heads + head * problem.group + row % problem.group
        live = jnp.broadcast_to(row < tile.tokens * problem.group, (rows, problem.head_dim))
        queries = pltriton.load(q.at[vector, dim], mask=live, other=0.0)
        steps = (tile.kv_end - tile.kv_start + step_keys - 1) // step_keys
        nothing = Softmax(jnp.full(rows, NO_SCORE, jnp.float32), jnp.zeros(rows, jnp.float32))
        if sinks is not None:
            position = tile.position + jnp.arange(rows) // problem.group
            nothing = nothing.with_sinks(sinks[head, jnp.arange(rows)], tile.has_key(position))
        start = jnp.zeros(queries.shape, jnp.float32), nothing
        weighted, softmax = lax.fori_loop(0, steps, partial(step, queries), start)
        result = softmax.normalize(weighted)

        @pl.when(tile.piece == WHOLE)
        def _() -> None:
            pltriton.store(out.at[vector, dim], result.astype(out.dtype), mask=live)

        @pl.when(tile.piece != WHOLE)
        def _() -> None:
            pltriton.store(partials.out.at[tile.piece, head, row, dim], result, mask=live)
            partials.log2_normalizer[tile.piece, head, jnp.arange(rows)] = softmax.log2_normalizer()
