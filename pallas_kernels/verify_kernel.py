"""Sampling and verification on Pallas's Triton backend, in two launches.

The scan reads each logit once, and finds the best token of each piece of a row. The merge picks
among a row's pieces, and compares with the drafts.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.noise import gumbel

_STEP_TOKENS = 1024  # Eight for each thread of four warps.
_BLOCKS = 1024  # Rows split until each of an H100's multiprocessors has about eight blocks.
_NO_TOKEN = 2**31 - 1


@partial(jax.jit, static_argnums=6)
def verify(
    logits: Array,
    temperature: Array,
    cutoff: Array,
    keys: Array,
    drafts: Array,
    live: Array,
    interpret: bool,
) -> tuple[Array, Array]:
    rows, vocab_size = logits.shape
    piece_steps = pl.cdiv(pl.cdiv(vocab_size, _STEP_TOKENS), pl.cdiv(_BLOCKS, rows))
    pieces = rows, pl.cdiv(vocab_size, piece_steps * _STEP_TOKENS)
    scores, candidates = pl.pallas_call(
        partial(_scan, piece_steps),
        out_shape=(ShapeDtypeStruct(pieces, jnp.float32), ShapeDtypeStruct(pieces, jnp.int32)),
        grid=pieces,
        compiler_params=pltriton.CompilerParams(num_warps=4),
        interpret=interpret,
        name="triton_verify_scan",
    )(logits, temperature, cutoff, keys, live.reshape(1))
    return pl.pallas_call(
        _merge,
        out_shape=2 * (ShapeDtypeStruct((rows,), jnp.int32),),
        grid=(rows,),
        compiler_params=pltriton.CompilerParams(num_warps=1),
        interpret=interpret,
        name="triton_verify_merge",
    )(scores, candidates, drafts)


def _scan(
    piece_steps: int,
    logits: Any,
    temperatures: Any,
    cutoffs: Any,
    keys: Any,
    live: Any,
    scores: Any,
    candidates: Any,
) -> None:
    row, piece = pl.program_id(0), pl.program_id(1)
    temperature, cutoff, key = temperatures[row], cutoffs[row], (keys[row, 0], keys[row, 1])
    first_ids = piece * piece_steps * _STEP_TOKENS + jnp.arange(_STEP_TOKENS)
    # Not `where`, whose two constants Pallas would lower as booleans.
    steps = (row < live[0]).astype(jnp.int32) * piece_steps

    # Each lane keeps its own best, so threads meet only once, after the loop.
    def step(is_sampled: bool, index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        best_score, best_id = best
        ids = first_ids + index * _STEP_TOKENS
        logit = pltriton.load(logits.at[row, ids], mask=ids < logits.shape[1], other=-jnp.inf)
        score = logit + temperature * gumbel(key, ids) if is_sampled else logit
        is_better = (logit >= cutoff) & (score > best_score)  # Never true of NaN or -inf.
        return jnp.where(is_better, score, best_score), jnp.where(is_better, ids, best_id)

    def search(is_sampled: bool) -> tuple[Array, Array]:
        nothing = jnp.full(_STEP_TOKENS, -jnp.inf, jnp.float32), jnp.zeros_like(first_ids)
        return _first_best(*lax.fori_loop(0, steps, partial(step, is_sampled), nothing))

    scores[row, piece], candidates[row, piece] = lax.cond(
        temperature > 0, partial(search, True), partial(search, False)
    )


def _merge(scores: Any, candidates: Any, drafts: Any, tokens: Any, accepted: Any) -> None:
    rows, pieces = scores.shape
    piece = jnp.minimum(jnp.arange(pl.next_power_of_2(pieces)), pieces - 1)

    def token_of(row: Array) -> Array:
        return _first_best(scores[row, piece], candidates[row, piece])[1]

    # Blocks can't wait for each other, so each merges again the few later rows that it needs.
    def agrees(row: Array) -> Array:
        inside = jnp.minimum(row, rows - 1)
        return (row < rows) & (token_of(inside) == drafts[inside])

    row = pl.program_id(0)
    tokens[row] = token_of(row)
    accepted[row] = lax.while_loop(agrees, lambda later: later + 1, row) - row


def _first_best(scores: Array, ids: Array) -> tuple[Array, Array]:
    """The highest score, and the lowest id that has it. No score is NaN."""
    best = scores.max()
    return best, jnp.where(scores == best, ids, _NO_TOKEN).min()
