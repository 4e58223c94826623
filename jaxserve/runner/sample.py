"""A step's second launch: from the picked hidden states to tokens."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.runner.forward import Trace
from jaxserve.runner.model import Model
from jaxserve.runner.rows import NO_ROW, Rows
from jaxserve.sampling.adjustments import TokenTables, adjust
from jaxserve.sampling.choice import choose
from jaxserve.sampling.logprobs import pack_scores, pack_without_scores
from jaxserve.sampling.settings import Settings


def sample(
    model: Model,
    max_logprobs: int,
    size: int,
    payload: None,
    weights: list[Array],
    trace: Trace,
    all_settings: Settings,
    rows: Rows,
    tables: TokenTables,
) -> tuple:
    """The result has a row for each pick, laid out as `sampling.logprobs` says."""
    ops, picks, live = model.backend.choice, trace.picks[:size], trace.num_picks
    is_live = jnp.arange(size) < live
    row, positions = jnp.where(is_live, trace.rows[picks], NO_ROW), trace.positions[picks] + 1
    settings = jax.tree.map(lambda column: column[row], all_settings)
    logits = model.decoder(weights).head(trace.hidden[picks], live)

    @jax.named_scope("adjust")
    def adjusted() -> Array:
        return adjust(logits, jax.tree.map(lambda table: table[row], tables), settings, positions)

    # Options cost nothing in a step where no request uses them. Logits that passed through a
    # branch would be copied, so each branch makes its own choice.
    token_ids = lax.cond(
        (is_live & settings.is_adjusted).any(),
        lambda: choose(ops, adjusted(), settings, positions, live),
        lambda: choose(ops, logits, settings, positions, live),
    )
    result = lax.cond(
        (is_live & settings.wants_logprobs).any(),
        lambda: pack_scores(ops, logits, token_ids, max_logprobs, live),
        lambda: pack_without_scores(token_ids, max_logprobs),
    )

    rows = rows._replace(last_token=rows.last_token.at[row].set(token_ids, mode="drop"))
    output_counts = tables.output_counts.at[row, token_ids].add(1, mode="drop")
    return rows, tables._replace(output_counts=output_counts), result


def score(
    model: Model, max_logprobs: int, size: int, payload: Array, weights: list[Array], trace: Trace
) -> tuple:
    """Logprobs of up to `size` prompt tokens. The payload is (first batch token, count, *ids)."""
    first, live, token_ids = payload[0], payload[1], payload[2:]
    logits = model.decoder(weights).head(trace.hidden[first + jnp.arange(size)], live)
    return (pack_scores(model.backend.choice, logits, token_ids, max_logprobs, live),)
