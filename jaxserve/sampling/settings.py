"""`SamplingParams` as arrays, so that any mix of options runs in one compiled program."""

from collections import abc
from typing import Any, NamedTuple

import numpy as np

from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.scheduler import Sequence

_GREEDY_BELOW = 1e-5
_HUGE = 1e30  # Beyond this, float32 arithmetic on logits would overflow.


class Settings(NamedTuple):
    """Each field has one entry for each sequence."""

    temperature: Any
    min_p: Any
    top_k: Any
    top_p: Any
    repetition_penalty: Any
    frequency_penalty: Any
    presence_penalty: Any
    min_len: Any
    """No stop id is drawn for a position before this one."""
    is_adjusted: Any
    is_constrained: Any
    wants_logprobs: Any
    seed: Any

    @staticmethod
    def blank(count: int) -> "Settings":
        real, integer, flag = np.float32, np.int32, np.bool_
        dtypes = (real, real, integer, real, real, real, real, integer, flag, flag, flag)
        columns = [np.zeros(count, dtype) for dtype in dtypes]
        return Settings._make([*columns, np.zeros((count, 2), np.uint32)])

    @staticmethod
    def of(sequences: abc.Sequence[Sequence], padded_count: int) -> "Settings":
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


def _settings_of(sequence: Sequence) -> Settings:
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
