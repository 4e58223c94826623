"""All that passes between a client and the engine's core.

It is plain data, so it can cross to another process. Within a process it passes by reference.
"""

import itertools
import os
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from jaxserve.config import EngineConfig, Limits
from jaxserve.engine.activations import NewActivations
from jaxserve.engine.metrics import EngineMetrics
from jaxserve.errors import EngineStoppedError
from jaxserve.requests.hook_choices import NO_HOOKS, HookChoice, HookOffer
from jaxserve.requests.images import PromptImages
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import Scores
from jaxserve.requests.pooling import PoolingOffer, Segments
from jaxserve.requests.sampling_params import SamplingParams, TokenLists
from jaxserve.scheduler import FinishReason
from jaxserve.text.constraint import Constraint
from jaxserve.vision.preprocessor import Preprocessor

T = TypeVar("T")

_numbers = itertools.count()


def new_key() -> int:
    """A number that no other request or call has, whichever process made it."""
    return os.getpid() << 40 | next(_numbers)


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What a client must know of an engine to check its requests."""

    config: EngineConfig
    limits: Limits
    vocab_size: int
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    """Arguments of `SamplingParams` that the model's authors recommend."""
    tokenizer_folder: Path | None
    hooks: HookOffer = field(default_factory=HookOffer)
    pooling: PoolingOffer | None = None
    """None for a model that generates."""
    preprocessor: Preprocessor | None = None
    """For images, if the engine takes them."""

    @property
    def max_logprobs(self) -> int:
        most = self.config.max_logprobs
        return self.vocab_size if most == -1 else min(most, self.vocab_size)


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class EngineRequest:
    """One checked prompt, with how to sample its `params.n` completions."""

    key: int = field(default_factory=new_key)
    request_id: str
    """The caller's name for it, which needn't be unique."""
    prompt: str | None
    prompt_token_ids: "array[int]"
    params: SamplingParams
    max_len: int
    stop_token_ids: frozenset[int]
    token_lists: TokenLists
    constraint: Constraint | None
    priority: int
    cache_salt: str | None
    lora: LoRARequest | None
    hooks: HookChoice = NO_HOOKS
    images: PromptImages | None = None
    num_scored: int | None = None
    """How many tokens at the prompt's end get `prompt_logprobs`. By default, all that can."""
    shown_token_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the text."""
    segments: Segments | None = None
    """Only for a pooling model."""
    arrival_time: float = field(default_factory=time.monotonic)


class Update(NamedTuple):
    """What one step added to one completion of a request."""

    key: int
    completion: int
    token_ids: list[int]
    text: str
    scores: list[Scores] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    num_cached_tokens: int
    prompt_scores: list[Scores] | None
    """Set once for a request, in its first update."""
    weight_version: int
    activations: NewActivations | None = None
    pooled: Any = None
    """A pooling model's vector."""


@dataclass(frozen=True)
class AddRequests:
    """They enter together, or none does."""

    requests: list[EngineRequest]


@dataclass(frozen=True)
class AbortRequests:
    keys: list[int]


@dataclass(frozen=True)
class Call(Generic[T]):
    """A question or an order. The core's `Reply` holds a `T`."""

    key: int = field(default_factory=new_key, kw_only=True)


@dataclass(frozen=True)
class CancelCall:
    """If the call has not begun, it never does."""

    key: int


ToCore = AddRequests | AbortRequests | Call | CancelCall


@dataclass(frozen=True)
class Outputs:
    """One step's updates, for all of a client's requests."""

    updates: list[Update]

    def __reduce__(self) -> tuple[Callable, tuple]:
        """By columns: pickling a named tuple calls Python, and there is one for each token."""
        return _outputs_from_columns, tuple(zip(*self.updates, strict=True))


def _outputs_from_columns(*columns: tuple) -> Outputs:
    return Outputs(list(map(partial(tuple.__new__, Update), zip(*columns, strict=True))))


@dataclass(frozen=True)
class Failure:
    """These requests, or this call, have ended with an error."""

    keys: list[int]
    error: Exception


@dataclass(frozen=True)
class Reply:
    key: int
    value: Any


@dataclass(frozen=True)
class Stopped:
    """The step loop has ended, and every request with it."""

    error: EngineStoppedError


FromCore = Outputs | Failure | Reply | Stopped


class Status(NamedTuple):
    weight_version: int
    sleep_level: int | None


class GetStatus(Call[Status]):
    """Answered at once, even while a step or a sleep is under way."""


class GetMetrics(Call[EngineMetrics]):
    """Answered at once."""


class ResetPrefixCache(Call[bool]):
    """Does nothing, and gives False, while a request runs."""


class CompileAll(Call[None]):
    """Compiles every program now, and not when its shape is first needed."""


@dataclass(frozen=True)
class StartProfile(Call[bool]):
    """Gives False if a profile is being recorded already."""

    folder: Path


class StopProfile(Call[bool]):
    """Gives False if none is being recorded."""


class ListAdapters(Call[dict[str, str]]):
    """Gives the source of each adapter that has a name."""


@dataclass(frozen=True)
class LoadAdapter(Call[None]):
    name: str
    path: str
    replaces: bool


@dataclass(frozen=True)
class UnloadAdapter(Call[bool]):
    """Gives False if no adapter has that name."""

    name: str


@dataclass(frozen=True)
class HoldAdapter(Call[bool]):
    """Keeps what a name stands for now, even if it is unloaded. Gives False if it has none."""

    name: str


@dataclass(frozen=True)
class HeldAdapter(LoRARequest):
    hold: int = field(kw_only=True)
    """The key of its `HoldAdapter`."""


@dataclass(frozen=True)
class ReleaseAdapter(Call[None]):
    hold: int


@dataclass(frozen=True)
class UpdateAdapter(Call[None]):
    name: str
    params: Any
    scale: float


@dataclass(frozen=True)
class ReadWeights(Call[dict[str, Any]]):
    to_host: bool


@dataclass(frozen=True)
class UpdateWeights(Call[int]):
    """Gives their version."""

    arrays: dict[str, Any]
    waits: bool
    """Whether open requests first finish on the old weights."""


@dataclass(frozen=True)
class Sleep(Call[None]):
    level: int
    aborts: bool = False
    """Whether open requests are ended, and not waited for."""


class IsAsleep(Call[bool]):
    """Answered between steps, and so after any `Sleep` that has begun."""


@dataclass(frozen=True)
class WakeUp(Call[None]):
    """Runs once the engine is idle."""

    reloads: bool = False
    """Whether weights that were dropped are read from disk. A trainer's are not there."""
    only_weights: bool = False


class ReloadWeights(Call[bool]):
    """From disk. Does nothing, and gives False, unless the engine is asleep."""


@dataclass(frozen=True)
class LoadCheckpoint(Call[int]):
    """Gives the new version. Open requests first finish on the old weights."""

    path: str
