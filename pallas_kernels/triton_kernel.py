"""A plain flash attention on Pallas's Triton backend: one block for each tile and KV head."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.problem import Operands, Problem
from pallas_kernels.softmax import NO_SCORE, Softmax
from pallas_kernels.tuning import TritonTuning
from pallas_kernels.work_list import Tile, cut_queries, list_tiles


@partial(jax.jit, static_argnums=(1, 2, 3))
def attend(operands: Operands, problem: Problem, tuning: TritonTuning, interpret: bool) -> Array:
    q, k_pages, v_pages, page_table, kv_lens, query_starts = operands
    rows = max(tuning.rows, pl.next_power_of_2(problem.group))
    work = list_tiles(cut_queries(problem, kv_lens, query_starts, problem.tokens_in(rows)))
    vectors = [array.reshape(-1, problem.head_dim) for array in (q, k_pages, v_pages)]
    out = pl.pallas_call(
        partial(_kernel, problem, rows, tuning.keys),
        out_shape=jax.ShapeDtypeStruct(vectors[0].shape, q.dtype),
        grid=(len(work.table) * problem.kv_heads,),
        compiler_params=pltriton.CompilerParams(num_warps=tuning.warps, num_stages=tuning.stages),
        interpret=interpret,
        name="triton_attention",
    )(work.table, page_table, *vectors)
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
    out: Any,
) -> None:
    tile = Tile.read(tiles, pl.program_id(0) // problem.kv_heads)
    head = pl.program_id(0) % problem.kv_heads
    row = jnp.arange(rows)[:, None]
    dim = jnp.arange(problem.head_dim)[None, :]

    def step(queries: Array, index: Array, carry: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        weighted, softmax = carry
        key = tile.kv_start + index * step_keys + jnp.arange(step_keys)
        # Keys past the end reread the last one, so that nothing stale is ever loaded.
        source = jnp.minimum(key, tile.kv_end - 1)
        page = page_table[tile.request, source // problem.page_size]
        slot = page * problem.page_size + source % problem.page_size
        vector = (slot * problem.kv_heads + head)[:, None]
        scores = jnp.dot(queries, k[vector, dim].T, preferred_element_type=jnp.float32)
        visible = problem.visible(tile.position + row // problem.group, key[None, :], tile.kv_end)
        softmax, weights, decay = softmax.absorb(
            jnp.where(visible, scores, -jnp.inf), problem.log2_scale
        )
        update = jnp.dot(
            weights.astype(v.dtype), v[vector, dim], preferred_element_type=jnp.float32
        )
        return weighted * decay[:, None] + update, softmax

    @pl.when(tile.tokens > 0)
    def _() -> None:
        token = tile.first_token + row // problem.group
        vector = token * problem.q_heads + head * problem.group + row % problem.group
        live = jnp.broadcast_to(row < tile.tokens * problem.group, (rows, problem.head_dim))
        queries = pltriton.load(q.at[vector, dim], mask=live, other=0.0)
        steps = (tile.kv_end - tile.kv_start + step_keys - 1) // step_keys
        nothing = Softmax(jnp.full(rows, NO_SCORE, jnp.float32), jnp.zeros(rows, jnp.float32))
        start = jnp.zeros(queries.shape, jnp.float32), nothing
        weighted, softmax = lax.fori_loop(0, steps, partial(step, queries), start)
        pltriton.store(
            out.at[vector, dim], softmax.normalize(weighted).astype(out.dtype), mask=live
        )
