"""A step's second launch: from the hidden states at `logit_indices` to tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.ops.acceptance import NO_DRAFT, accepted_lengths
from jaxserve.runner.model import Model
from jaxserve.runner.state import FIRST_DRAFT, NO_ROW, DeviceState
from jaxserve.sampling.adjustments import adjust, count_drafts
from jaxserve.sampling.choice import as_sampled, choose
from jaxserve.sampling.groups import replace_rows
from jaxserve.sampling.logprobs import pack_scores, pack_without_scores
from jaxserve.sampling.masks import apply_masks
from jaxserve.sampling.processors import Processing
from jaxserve.sampling.settings import Settings

REJECTED = -1
"""The token id of a row that comes after a wrong draft."""
BROKEN = -2
"""The token id of a row whose logits are not all finite."""


def sample(
    model: Model,
    max_logprobs: int,
    reports_as_sampled: bool,
    size: int,
    payload: None,
    state: DeviceState,
) -> tuple[DeviceState, Array]:
    """Draws from each row of logits, and keeps a sequence's draws while they equal its drafts.

    The result has a row for each of those, laid out as `sampling.logprobs` says.
    """
    activations, rows, tables = state.activations, state.rows, state.tables
    ops, live = model.backend.choice, activations.num_logits
    logit_indices = activations.logit_indices[:size]
    index, inputs, depths = (
        jnp.arange(size),
        activations.token_ids[logit_indices],
        activations.depths[:size],
    )
    is_live = index < live
    row, positions = (
        jnp.where(is_live, activations.rows[logit_indices], NO_ROW),
        activations.positions[logit_indices] + 1,
    )
    drafts = jnp.roll(jnp.where(depths > 0, inputs, NO_DRAFT), -1)
    settings = jax.tree.map(lambda column: column[row], state.settings)
    hidden = activations.hidden[logit_indices]
    logits = model.decoder(state.weights).ends.head(hidden, live)
    is_adjusted = is_live & (settings.is_adjusted | settings.is_constrained)
    wants_logprobs = is_live & settings.wants_logprobs
    processing = None
    if processors := model.hooks.processors:
        most = model.limits.max_drafts
        processing = Processing(processors, state.processors, row, inputs, depths, most)
        is_adjusted |= is_live & processing.is_processed

    @jax.named_scope("adjust")
    def adjusted(group: Array) -> tuple[Array, Settings[Array]]:
        own_settings = jax.tree.map(lambda column: column[group], settings)
        own_tables = jax.tree.map(lambda table: table[row[group]], tables)
        own_tables = count_drafts(own_tables, group, inputs, depths, model.limits.max_drafts)
        changed = adjust(logits[group], own_tables, own_settings, positions[group])
        if processing:
            changed = processing.apply(changed, group)
        masked = apply_masks(
            changed, logits[group], state.masks[group], own_settings.is_constrained
        )
        return masked, own_settings

    def draw_adjusted(group: Array, count: Array) -> Array:
        return choose(ops, *adjusted(group), positions[group], drafts[group], count)[0]

    # Options cost only the rows that use them. Those pass for greedy here, and are drawn again.
    plain = settings._replace(temperature=jnp.where(is_adjusted, 0, settings.temperature))
    token_ids, accepted = choose(ops, logits, plain, positions, drafts, live)
    token_ids = replace_rows(token_ids, is_adjusted, draw_adjusted)
    accepted = jnp.where(is_adjusted, accepted_lengths(token_ids, drafts), accepted)

    def score_as_sampled(group: Array, count: Array) -> Array:
        sampled = as_sampled(ops, *adjusted(group), count)
        is_wanted = jnp.arange(len(group)) < count
        return pack_scores(ops, sampled, token_ids[group], max_logprobs, is_wanted)

    unscored = pack_without_scores(token_ids, max_logprobs)
    if reports_as_sampled:
        result = replace_rows(unscored, wants_logprobs, score_as_sampled)
    else:
        result = lax.cond(
            wants_logprobs.any(),
            lambda: pack_scores(ops, logits, token_ids, max_logprobs, wants_logprobs),
            lambda: unscored,
        )

    accepted = accepted[index - depths]
    is_kept, last = depths <= accepted, jnp.where(depths == accepted, row, NO_ROW)
    last_two = jnp.stack([inputs, token_ids], axis=1)
    rows = rows._replace(
        num_computed=rows.num_computed.at[last].set(positions, mode="drop"),
        tokens=rows.tokens.at[last, :FIRST_DRAFT].set(last_two, mode="drop"),
    )
    if processing:
        state = state._replace(processors=processing.after(token_ids, last != NO_ROW))
    # Finite weights turn a finite state into finite logits, and this saves a pass over those.
    is_sound = jnp.isfinite(hidden).all(axis=1) & jnp.isfinite(logits[index, token_ids])
    outcomes = jnp.where(is_sound, token_ids, BROKEN)
    result = result.at[:, 0].set(jnp.where(is_kept, outcomes, REJECTED))
    return state._replace(rows=rows, tables=tables.with_outputs(row, token_ids, is_kept)), result


def score(
    model: Model, max_logprobs: int, size: int, payload: np.ndarray, state: DeviceState
) -> tuple[DeviceState, Array]:
    """Logprobs of up to `size` prompt tokens. The payload is (first batch token, count, *ids)."""
    packed = jnp.asarray(payload)
    first, live, token_ids = packed[0], packed[1], packed[2:]
    hidden = state.activations.hidden[first + jnp.arange(size)]
    logits = model.decoder(state.weights).ends.head(hidden, live)
    is_live = jnp.arange(size) < live
    return state, pack_scores(model.backend.choice, logits, token_ids, max_logprobs, is_live)
