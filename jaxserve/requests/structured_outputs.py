"""The form that a reply must take."""

import json as json_module
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.utils.checks import brief

MAX_GRAMMAR_CHARACTERS = 2**19
_FORMS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of the first six. See docs/structured-output.md."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, form) is not None for form in _FORMS) != 1:
            raise _error(f"needs exactly one of {', '.join(_FORMS)}")
        self._require("json", isinstance(self.json, str | Mapping), "a schema, or its JSON text")
        for name in ("regex", "grammar", "structural_tag", "whitespace_pattern"):
            value = getattr(self, name)
            self._require(name, isinstance(value, str) and value != "", "a non-empty string")
        choice = self.choice if isinstance(self.choice, list | tuple) else ()
        is_text = bool(choice) and all(isinstance(option, str) for option in choice)
        self._require("choice", is_text, "a non-empty list of strings")
        self._require("json_object", self.json_object is True, "true")
        self._require("disable_any_whitespace", self.disable_any_whitespace in (0, 1), "a boolean")
        try:
            size = len(json_module.dumps(vars(self), allow_nan=False, ensure_ascii=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise _error(f"is not JSON: {error}") from error
        if size > MAX_GRAMMAR_CHARACTERS:
            raise _error(f"has {size} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if (value := getattr(self, name)) is not None and not holds:
            raise _error(f"needs {name} to be {expected}, not {brief(value)}")


def _error(problem: str) -> RequestError:
    return RequestError("structured_outputs", problem)
