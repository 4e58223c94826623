"""Bias, allowed ids, `min_tokens` and the three penalties: changes to single tokens' logits."""

from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.requests.sampling_params import TokenLists
from jaxserve.sampling.settings import Settings
from jaxserve.scheduler import Sequence

A = TypeVar("A")
"""A NumPy array on the host, and a JAX array on the device."""

_IS_STOP, _IN_PROMPT, _ONE_OUTPUT = 1, 2, 4


class TokenTables(NamedTuple, Generic[A]):
    """Each field ends in a vocabulary axis, so that no list in a sequence has a length limit."""

    bias: A  # float32[..., V]
    """-inf where a token isn't allowed."""
    usage: A  # int32[..., V]
    """A bit for a stop id, a bit for a token of the prompt, and above them its count as output."""

    @staticmethod
    def blank(*shape: int, zeros: Any = np.zeros) -> "TokenTables":
        return TokenTables(zeros(shape, np.float32), zeros(shape, np.int32))

    @staticmethod
    def of(sequence: Sequence, vocab_size: int) -> "TokenTables[np.ndarray]":
        lists = sequence.token_lists or TokenLists.of(sequence.params, sequence.stop_token_ids)
        tables = TokenTables.blank(vocab_size)
        if len(lists.allowed):
            tables.bias[:] = -np.inf
            tables.bias[lists.allowed] = 0
        tables.bias[lists.biased] += lists.biases
        tables.usage[lists.stops] |= _IS_STOP
        tables.usage[sequence.token_ids[: sequence.prompt_len]] |= _IN_PROMPT
        np.add.at(tables.usage, sequence.token_ids[sequence.prompt_len :], _ONE_OUTPUT)
        return tables

    def with_outputs(self, rows: Array, token_ids: Array, is_counted: Array) -> "TokenTables":
        counted = jnp.asarray(self.usage).at[rows, token_ids]
        return TokenTables(self.bias, counted.add(_ONE_OUTPUT * is_counted, mode="drop"))


def count_drafts(
    tables: TokenTables[Array], logit_indices: Array, inputs: Array, depths: Array, most: int
) -> TokenTables[Array]:
    """A row's token follows the drafts before it, so its penalties count those as output.

    `tables` has a row for each of `logit_indices`, which index `inputs` and `depths`.
    """
    if most == 0:
        return tables
    back = jnp.arange(most)[None]
    earlier = inputs[jnp.maximum(logit_indices[:, None] - back, 0)]
    return tables.with_outputs(
        jnp.arange(len(logit_indices))[:, None], earlier, back < depths[logit_indices, None]
    )


def adjust(
    logits: Array, tables: TokenTables[Array], settings: Settings[Array], positions: Array
) -> Array:
    """`positions` are those of the tokens to be drawn. Other rows' tables may be stale."""
    adjusted = logits + tables.bias
    is_too_early = (positions < settings.min_len)[:, None]
    adjusted = jnp.where((tables.usage & _IS_STOP > 0) & is_too_early, -jnp.inf, adjusted)

    output_counts = tables.usage // _ONE_OUTPUT
    in_output, was_seen = output_counts > 0, tables.usage >= _IN_PROMPT
    factor = jnp.where(was_seen, settings.repetition_penalty[:, None], 1)
    adjusted = jnp.where(adjusted > 0, adjusted / factor, adjusted * factor)
    adjusted -= settings.frequency_penalty[:, None] * output_counts.astype(jnp.float32)
    adjusted -= jnp.where(in_output, settings.presence_penalty[:, None], 0)
    return jnp.where(settings.is_adjusted[:, None], adjusted, logits)
