"""The `structured_outputs_config` setting, which takes vLLM's JSON."""

from collections.abc import Mapping
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.utils.checks import brief

# llguidance does the work of each.
_BACKENDS = ("auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer")
_TYPES = {
    "backend": str,
    "reasoning_parser": str,
    "disable_any_whitespace": bool,
    "disable_fallback": bool,
    "disable_additional_properties": bool,
    "enable_in_reasoning": bool,
}
_INSTEAD = {
    "disable_additional_properties": 'put "additionalProperties": false in the schema',
    "enable_in_reasoning": "with --reasoning-parser none, a grammar holds from the first token",
}


def check_structured_outputs_config(entries: Mapping[str, Any]) -> None:
    for name, value in entries.items():
        if name not in _TYPES:
            raise _error(f"{brief(name)} is not one of {', '.join(_TYPES)}")
        if not isinstance(value, _TYPES[name]):
            expected = "true or false" if _TYPES[name] is bool else "a name"
            raise _error(f"{name} must be {expected}, not {brief(value)}")
        if value and name in _INSTEAD:
            raise _error(f"{name} is not implemented: {_INSTEAD[name]}")
    if (backend := entries.get("backend", "auto")) not in _BACKENDS:
        raise _error(f"backend must be one of {', '.join(_BACKENDS)}, not {brief(backend)}")


def _error(problem: str) -> StartupError:
    return StartupError(f"structured_outputs_config: {problem}")
