"""The `speculative_config` setting, which takes vLLM's JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.utils.checks import brief, is_integer

METHODS = ("ngram", "draft_model", "eagle3", "mtp", "dflash")
MOST_DRAFTS = 32

# Options of vLLM's, with the values that ask for nothing that would differ here.
_NO_EFFECT: dict[str, tuple[Any, ...]] = {
    "draft_sample_method": ("greedy", "probabilistic"),
    "rejection_sample_method": ("standard",),
    "draft_tensor_parallel_size": (1,),
    "enforce_eager": (True, False),
    "parallel_drafting": (False,),
    "disable_padded_drafter_batch": (True, False),
    "use_local_argmax_reduction": (True, False),
    "revision": ("main",),
}
_MTP_SPELLINGS = "mimo_mtp", "qwen3_next_mtp", "qwen3_5_mtp", "glm4_moe_mtp", "deepseek_mtp"
_ALIASES = {"ngram_gpu": "ngram"} | dict.fromkeys(_MTP_SPELLINGS, "mtp")


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None = None
    """None leaves it to the drafter's checkpoint."""
    model: str | None = None
    num_speculative_tokens: int
    prompt_lookup_min: int = 5
    prompt_lookup_max: int = 5
    adaptive: bool = True
    max_model_len: int | None = None
    num_speculative_tokens_per_batch_size: tuple[tuple[int, int, int], ...] = ()

    @staticmethod
    def parse(value: Any) -> "SpeculativeConfig":
        options = {name: v for name, v in _as_mapping(value).items() if v is not None}
        for name in options.keys() - {field.name for field in fields(SpeculativeConfig)}:
            if (given := options.pop(name)) not in _NO_EFFECT.get(name, ()):
                raise _error(f"{name}={brief(given)} is unknown or not implemented")
        if options.get("model") in ("ngram", "[ngram]"):
            options.setdefault("method", "ngram")
            del options["model"]
        if isinstance(method := options.get("method"), str):
            options["method"] = _ALIASES.get(method, method)
        bounds = "prompt_lookup_min", "prompt_lookup_max"
        for name, other in (bounds, bounds[::-1]):
            if is_integer(options.get(other)) and 1 <= options[other] <= 32:
                options.setdefault(name, options[other])
        options.setdefault("num_speculative_tokens", None)
        return SpeculativeConfig(**options)

    def __post_init__(self) -> None:
        if self.method not in METHODS and (self.method or not self.model):
            raise _error(f"method must be one of {', '.join(METHODS)}, not {brief(self.method)}")
        if self.method not in ("ngram", "mtp") and not (self.model and isinstance(self.model, str)):
            raise _error("model must be the drafter's Hub name or folder")
        if self.method == "ngram" and self.model:
            raise _error(f"ngram takes no model, and is given {brief(self.model)}")
        self._check_integer("num_speculative_tokens", 1, MOST_DRAFTS)
        self._check_integer("prompt_lookup_max", 1, 32)
        self._check_integer("prompt_lookup_min", 1, self.prompt_lookup_max)
        if self.max_model_len is not None:
            self._check_integer("max_model_len", 1, 2**31)
        if not isinstance(self.adaptive, bool):
            raise _error(f"adaptive must be true or false, not {brief(self.adaptive)}")
        table = self.num_speculative_tokens_per_batch_size
        if not isinstance(table, list | tuple) or not all(map(_is_range, table)):
            raise _error("num_speculative_tokens_per_batch_size must hold [from, to, drafts] lists")
        if any(a[1] >= b[0] for a, b in pairwise(sorted(map(tuple, table)))):
            raise _error("the ranges of num_speculative_tokens_per_batch_size overlap")

    def most_drafts(self, batch_size: int) -> int:
        """A size that the table leaves out takes the entry before it."""
        table = sorted(map(tuple, self.num_speculative_tokens_per_batch_size))
        caps = [drafts for start, _, drafts in table if start <= batch_size]
        return min([self.num_speculative_tokens, *caps[-1:]])

    def _check_integer(self, name: str, low: int, high: int) -> None:
        if not (is_integer(value := getattr(self, name)) and low <= value <= high):
            raise _error(f"{name} must be an integer from {low} to {high}, not {brief(value)}")


def _as_mapping(value: Any) -> Mapping[str, Any]:
    try:
        options = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise _error(f"not valid JSON: {error}") from error
    if not isinstance(options, Mapping):
        raise _error(f"must be a JSON object, not {brief(value)}")
    return {name: str(v) if isinstance(v, Path) else v for name, v in options.items()}


def _is_range(entry: Any) -> bool:
    is_triple = isinstance(entry, list | tuple) and len(entry) == 3
    return is_triple and all(is_integer(n) and n >= 0 for n in entry) and entry[0] <= entry[1]


def _error(problem: str) -> StartupError:
    return StartupError(f"speculative_config: {problem}")
