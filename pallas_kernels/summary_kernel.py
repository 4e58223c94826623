"""All that logprobs need of a row's logits, in one pass on Pallas's Triton backend."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.softmax import NO_SCORE

_SPANS_PER_BLOCK = 32


@partial(jax.jit, static_argnums=(3, 4))
def summarize_spans(
    logits: Array, token_ids: Array, is_wanted: Array, span: int, interpret: bool
) -> tuple[Array, Array, Array, Array]:
    rows, spans = len(logits), pl.cdiv(logits.shape[1], span)
    blocks = pl.cdiv(spans, _SPANS_PER_BLOCK)
    peaks, sums, counts, chosen = pl.pallas_call(
        partial(_kernel, span),
        out_shape=(
            ShapeDtypeStruct((rows, blocks * _SPANS_PER_BLOCK), jnp.float32),
            ShapeDtypeStruct((rows, blocks), jnp.float32),
            ShapeDtypeStruct((rows, blocks), jnp.int32),
            ShapeDtypeStruct((rows,), jnp.float32),
        ),
        grid=(rows, blocks),
        compiler_params=pltriton.CompilerParams(num_warps=4),
        interpret=interpret,
        name="triton_summary",
    )(logits, token_ids, is_wanted.astype(jnp.int32))
    return peaks[:, :spans], jax.nn.logsumexp(sums, axis=1), counts.sum(axis=1), chosen


def _kernel(
    span: int,
    logits: Any,
    token_ids: Any,
    is_wanted: Any,
    peaks: Any,
    log_sums: Any,
    counts: Any,
    chosen: Any,
) -> None:
    row, block = pl.program_id(0), pl.program_id(1)
    spans = block * _SPANS_PER_BLOCK + jnp.arange(_SPANS_PER_BLOCK)
    ids = spans[:, None] * span + jnp.arange(span)[None, :]
    is_read = (ids < logits.shape[1]) & (is_wanted[row] > 0)
    values = pltriton.load(logits.at[row, ids], mask=is_read, other=-jnp.inf)
    span_peaks = values.max(axis=1)
    peak = jnp.maximum(span_peaks.max(), NO_SCORE)
    peaks[row, spans] = span_peaks
    log_sums[row, block] = peak + jnp.log(jnp.exp(values - peak).sum(axis=1).sum())
    own = logits[row, jnp.clip(token_ids[row], 0, logits.shape[1] - 1)]
    counts[row, block] = (values > own).astype(jnp.int32).sum(axis=1).sum()

    @pl.when(block == 0)
    def _() -> None:
        chosen[row] = own
