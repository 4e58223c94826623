"""Bias, allowed ids, `min_tokens` and the three penalties: changes to single tokens' logits."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import Request


class TokenTables(NamedTuple):
    """Each field ends in a vocabulary axis, so that no list in a request has a length limit."""

    bias: Any
    """-inf where a token isn't allowed."""
    is_stop: Any
    in_prompt: Any
    output_counts: Any

    @staticmethod
    def blank(*shape: int, zeros: Any = np.zeros) -> "TokenTables":
        return TokenTables._make(zeros(shape, t) for t in (np.float32, bool, bool, np.int32))

    @staticmethod
    def of(request: Request, vocab_size: int) -> "TokenTables":
        params, tables = request.params, TokenTables.blank(vocab_size)
        if params.allowed_token_ids:
            tables.bias[:] = -np.inf
            tables.bias[params.allowed_token_ids] = 0
        if params.logit_bias:
            tables.bias[list(params.logit_bias)] += list(params.logit_bias.values())
        tables.is_stop[list(request.stop_token_ids)] = True
        tables.in_prompt[request.token_ids[: request.prompt_len]] = True
        np.add.at(tables.output_counts, request.token_ids[request.prompt_len :], 1)
        return tables


def count_drafts(tables: TokenTables, inputs: Array, depths: Array, most: int) -> TokenTables:
    """A row's token follows the drafts before it, so its penalties count those as output."""
    if most == 0:
        return tables
    index, back = jnp.arange(len(inputs))[:, None], jnp.arange(most)[None]
    is_draft = (back < depths[:, None]).astype(jnp.int32)
    counts = tables.output_counts.at[index, inputs[jnp.maximum(index - back, 0)]].add(is_draft)
    return tables._replace(output_counts=counts)


def adjust(logits: Array, tables: TokenTables, settings: Settings, positions: Array) -> Array:
    """`positions` are those of the tokens to be drawn. Other rows' tables may be stale."""
    adjusted = logits + tables.bias
    is_too_early = (positions < settings.min_len)[:, None]
    adjusted = jnp.where(tables.is_stop & is_too_early, -jnp.inf, adjusted)

    in_output = tables.output_counts > 0
    factor = jnp.where(tables.in_prompt | in_output, settings.repetition_penalty[:, None], 1)
    adjusted = jnp.where(adjusted > 0, adjusted / factor, adjusted * factor)
    adjusted -= settings.frequency_penalty[:, None] * tables.output_counts.astype(jnp.float32)
    adjusted -= jnp.where(in_output, settings.presence_penalty[:, None], 0)
    return jnp.where(settings.is_adjusted[:, None], adjusted, logits)
