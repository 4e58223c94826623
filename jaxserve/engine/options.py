"""What follows from a request's `SamplingParams` alone. Its prompts and samples share it."""

from dataclasses import dataclass

from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.sampling.adjustments import TokenLists
from jaxserve.text.constraint import Constraint


@dataclass(frozen=True, kw_only=True)
class Options:
    params: SamplingParams
    """A checked copy, whose lists hold no id twice."""
    stop_token_ids: frozenset[int]
    token_lists: TokenLists
    constraint: Constraint | None
