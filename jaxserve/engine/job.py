"""What passes between callers and the step loop: jobs one way, updates the other."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxserve.models.adapter import Adapter
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.sampling.adjustments import TokenLists
from jaxserve.sampling.logprobs import Scores
from jaxserve.scheduler import FinishReason
from jaxserve.text.constraint import Constraint


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Job:
    """One checked prompt, with how to sample it."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    max_len: int
    stop_token_ids: frozenset[int]
    priority: int
    cache_salt: str | None
    adapter: Adapter | None = None
    num_scored: int | None = None
    """How many tokens at the prompt's end get `prompt_logprobs`. By default, all that can."""
    constraint: Constraint | None = None
    token_lists: TokenLists
    shown_token_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the text."""
    arrival_time: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class Update:
    """What one step added to one sample of a job."""

    job: Job
    sample: int
    token_ids: list[int]
    text: str
    scores: list[Scores] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    num_cached_tokens: int
    prompt_scores: list[Scores] | None
    """Set once for a job, in its first update."""
    weight_version: int


Listener = Callable[[list[Update] | Exception], None]
"""Takes a step's updates, or the error that ended the loop. Runs on the loop's thread."""
