"""How one request chooses its tokens, and when it stops."""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxserve.errors import RequestError
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.utils.checks import brief, is_integer, is_number

MAX_SAMPLES = 1024
MAX_TOKEN_LIST = 2**20
# Stop strings and bad words are looked for between steps, where every request waits for them.
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024
_SWITCHES = (
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "hidden_states",
    "detokenize",
)


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """See docs/sampling.md. A bad value raises a `ValueError` that names its field."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    hidden_states: bool = False
    activations: Sequence[int] | None = None
    prompt_activations: Sequence[int] | None = None
    steering: Mapping[int, Any] | None = None
    extra_args: Mapping[str, Any] | None = None
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_integer("n", 1, MAX_SAMPLES)
        self._check_number("temperature", 0, math.inf)
        self._check_number("top_p", 0, 1, low_allowed=False)
        self._check_integer("top_k", -1)
        self._check_number("min_p", 0, 1)
        self._check_integer("seed", -(2**63), 2**64 - 1, optional=True)
        self._check_number("presence_penalty", -2, 2)
        self._check_number("frequency_penalty", -2, 2)
        self._check_number("repetition_penalty", 0, math.inf, low_allowed=False)
        self._check_integer("logprobs", -1, optional=True)
        self._check_integer("prompt_logprobs", -1, optional=True)
        self._copy_hook_options()
        # A request for no tokens may still have something to return of its prompt.
        reads_prompt = self.prompt_logprobs is not None or self.prompt_activations
        self._check_integer("max_tokens", int(not reads_prompt), optional=True)
        self._check_integer("min_tokens", 0, self.max_tokens)
        for name in _SWITCHES:
            self._require(name, getattr(self, name) in (True, False), "true or false")
        is_kind = isinstance(self.output_kind, RequestOutputKind)
        self._require("output_kind", is_kind, "a RequestOutputKind")
        is_form = isinstance(self.structured_outputs, StructuredOutputsParams | None)
        self._require("structured_outputs", is_form, "StructuredOutputsParams")
        self._copy_collections()
        self._require("stop", self.detokenize or not self.stop, "empty if detokenize is false")

    @property
    def is_constrained(self) -> bool:
        """Whether the tokens that it may draw depend on those before."""
        return bool(self.structured_outputs or self.bad_words)

    def _copy_collections(self) -> None:
        """Checked copies, so that a caller who edits theirs can't change a running request."""
        self.stop, self.bad_words = self._strings("stop"), self._strings("bad_words")
        self.stop_token_ids = self._token_ids("stop_token_ids") or []
        self.allowed_token_ids = self._token_ids("allowed_token_ids")
        self._require("allowed_token_ids", self.allowed_token_ids != [], "non-empty")
        if (bias := self.logit_bias) is not None:
            is_valid = isinstance(bias, Mapping) and all(
                is_integer(token) and _is_finite(amount) for token, amount in bias.items()
            )
            self._require("logit_bias", is_valid, "a map from token ids to finite numbers")
            self.logit_bias = {
                int(token): float(min(max(bias[token], -100), 100)) for token in bias
            }

    def _copy_hook_options(self) -> None:
        """The engine checks them against its hooks."""
        for name in ("activations", "prompt_activations"):
            if (layers := getattr(self, name)) is not None:
                is_valid = isinstance(layers, Collection) and all(map(is_integer, layers))
                self._require(name, is_valid, "a list of layers' numbers")
                setattr(self, name, list(map(int, layers)))
        if (vectors := self.steering) is not None:
            is_valid = isinstance(vectors, Mapping) and all(
                is_integer(layer) and _is_vector(vector) for layer, vector in vectors.items()
            )
            self._require("steering", is_valid, "a map from layers' numbers to finite vectors")
            self.steering = {int(n): np.asarray(vectors[n], np.float32).tolist() for n in vectors}
        if self.extra_args is not None:
            expected = "a map from logits processors' names to their arguments"
            self._require("extra_args", isinstance(self.extra_args, Mapping), expected)
            self.extra_args = dict(self.extra_args)

    def _strings(self, name: str) -> list[str]:
        given = getattr(self, name)
        texts = [] if given is None else [given] if isinstance(given, str) else given
        is_text = isinstance(texts, Collection) and all(s and isinstance(s, str) for s in texts)
        self._require(name, is_text, "one or more non-empty strings")
        is_modest = len(texts) <= MAX_STOPS and all(len(s) <= MAX_STOP_LENGTH for s in texts)
        self._require(name, is_modest, f"up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        return list(map(str, texts))

    def _token_ids(self, name: str) -> list[int] | None:
        if (ids := getattr(self, name)) is None:
            return None
        self._require(name, isinstance(ids, Collection), "a list of token ids")
        self._require(name, len(ids) <= MAX_TOKEN_LIST, f"a list of up to {MAX_TOKEN_LIST} ids")
        is_valid = all(type(token) is int or is_integer(token) for token in ids)
        self._require(name, is_valid, "a list of token ids")
        return [int(token) for token in ids]

    def _check_integer(
        self, name: str, low: int, high: int | None = None, optional: bool = False
    ) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        is_valid = is_integer(value) and low <= value and (high is None or value <= high)
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        self._require(name, is_valid, f"an integer {bounds}")
        setattr(self, name, int(value))

    def _check_number(self, name: str, low: float, high: float, low_allowed: bool = True) -> None:
        value = getattr(self, name)
        is_valid = _is_finite(value) and low <= value <= high and (low_allowed or value != low)
        opening, closing = "[" if low_allowed else "(", "]" if high < math.inf else ")"
        self._require(name, is_valid, f"a number in {opening}{low}, {high}{closing}")
        setattr(self, name, float(value))

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise RequestError(name, f"must be {expected}, not {brief(getattr(self, name))}")


class TokenLists(NamedTuple):
    """A sequence's lists as arrays, made once and off the step loop."""

    allowed: np.ndarray
    biased: np.ndarray
    biases: np.ndarray
    stops: np.ndarray

    @staticmethod
    def of(params: SamplingParams, stop_token_ids: Collection[int]) -> "TokenLists":
        bias = params.logit_bias or {}
        return TokenLists(
            allowed=np.fromiter(params.allowed_token_ids or (), np.intp),
            biased=np.fromiter(bias, np.intp),
            biases=np.fromiter(bias.values(), np.float32),
            stops=np.fromiter(stop_token_ids, np.intp),
        )


def _is_vector(value: Any) -> bool:
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(value, np.float32)
    except (TypeError, ValueError, OverflowError):
        return False
    return vector.ndim == 1 and bool(np.isfinite(vector).all())


def _is_finite(value: Any) -> bool:
    try:
        return is_number(value) and math.isfinite(value)
    except OverflowError:  # An integer beyond any float.
        return False
