"""`SamplingParams` as arrays, so that any mix of options runs in one compiled program."""

from collections import abc
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.scheduler import Sequence

A = TypeVar("A")
"""A NumPy array on the host, and a JAX array on the device."""

_GREEDY_BELOW = 1e-5
_HUGE = 1e30  # Beyond this, float32 arithmetic on logits would overflow.


class Settings(NamedTuple, Generic[A]):
    """The options of S sequences."""

    temperature: A  # float32[S]
    min_p: A  # float32[S]
    top_k: A  # int32[S]
    top_p: A  # float32[S]
    repetition_penalty: A  # float32[S]
    frequency_penalty: A  # float32[S]
    presence_penalty: A  # float32[S]
    min_len: A  # int32[S]
    """No stop id is drawn for a position before this one."""
    is_adjusted: A  # bool[S]
    is_constrained: A  # bool[S]
    wants_logprobs: A  # bool[S]
    seed: A  # uint32[S, 2]

    @staticmethod
    def blank(count: int) -> "Settings[np.ndarray]":
        return Settings(
            temperature=np.zeros(count, np.float32),
            min_p=np.zeros(count, np.float32),
            top_k=np.zeros(count, np.int32),
            top_p=np.zeros(count, np.float32),
            repetition_penalty=np.zeros(count, np.float32),
            frequency_penalty=np.zeros(count, np.float32),
            presence_penalty=np.zeros(count, np.float32),
            min_len=np.zeros(count, np.int32),
            is_adjusted=np.zeros(count, np.bool_),
            is_constrained=np.zeros(count, np.bool_),
            wants_logprobs=np.zeros(count, np.bool_),
            seed=np.zeros((count, 2), np.uint32),
        )

    @staticmethod
    def of(sequences: abc.Sequence[Sequence], padded_count: int) -> "Settings[np.ndarray]":
        table = Settings.blank(padded_count)
        for index, sequence in enumerate(sequences):
            for column, value in zip(table, _settings_of(sequence), strict=True):
                column[index] = value
        return table


def is_adjusted(params: SamplingParams) -> bool:
    """Whether the sequence needs per-token tables: see `adjustments`."""
    has_penalty = (
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )
    return bool(has_penalty or params.logit_bias or params.allowed_token_ids or params.min_tokens)


def _settings_of(sequence: Sequence) -> Settings[object]:
    params = sequence.params
    return Settings(
        temperature=0 if params.temperature < _GREEDY_BELOW else min(params.temperature, _HUGE),
        min_p=params.min_p,
        top_k=params.top_k if 0 < params.top_k < 2**31 else 0,
        top_p=params.top_p,
        repetition_penalty=min(max(params.repetition_penalty, 1 / _HUGE), _HUGE),
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        min_len=sequence.prompt_len + params.min_tokens,
        is_adjusted=is_adjusted(params),
        is_constrained=sequence.grammar is not None,
        wants_logprobs=params.logprobs is not None,
        seed=divmod(sequence.seed, 2**32),
    )
