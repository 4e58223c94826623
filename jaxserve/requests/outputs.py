"""What generation returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Scores(NamedTuple):
    """One position's logprobs, as the engine reports them."""

    token_id: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    hidden_state: np.ndarray | None = None


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None


TokenLogprobs = dict[int, Logprob]
"""One position, by token id: the token that stands there first, then the likeliest ones."""


@dataclass(slots=True)
class CompletionOutput:
    """One of a prompt's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[TokenLogprobs] | None
    finish_reason: str | None = None
    """"stop", "length", "abort" or "error", once it has ended."""
    stop_reason: str | int | None = None
    """The stop string, stop id or error that ended it. None for the model's own end of text."""
    weight_versions: list[int] = field(default_factory=list)
    """For each token, the version of the weights that drew it."""
    hidden_states: np.ndarray | None = field(default=None, compare=False)
    """float32 `[tokens, width]`: for each token, the normed state that predicted it."""
    activations: dict[int, np.ndarray] | None = field(default=None, compare=False)
    """By layer, float32 `[tokens, width]`: for each token, the state that predicted it."""
    pooled: np.ndarray | None = field(default=None, compare=False, repr=False)
    """How a pooling model's vector reaches the server."""


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None
    """The first is None, since nothing predicts it."""
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    weight_version: int = 0
    """Of the latest step that it took part in."""
    prompt_hidden_states: np.ndarray | None = field(default=None, compare=False)
    """Those that predicted each prompt token but the first."""
    prompt_activations: dict[int, np.ndarray] | None = field(default=None, compare=False)
    """By layer, float32 `[prompt tokens, width]`: each token's own state."""
