"""What a grammar can enforce of a schema, for tools that are not `strict`.

Leaving a keyword out only ever allows more, so every value that fits the schema can be written.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jaxserve.text.grammar_trial import may_force_much
from jaxserve.text.json_grammar import Schema, json_rule

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_KEPT = {"const", "enum", "required", "minItems", "maxItems", "minLength", "maxLength"}
_KEPT |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_TRIED = {"format", "pattern", "multipleOf"}  # llguidance takes only some values of these.
_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf"}
_NAMING = {"properties", "$defs", "definitions"}
_LONGEST_TRIED = 2048


def enforceable(schema: Schema) -> dict[str, Any]:
    """A copy with no annotations, and none of the keywords that llguidance would refuse."""
    loose = {}
    for keyword, value in schema.items():
        if keyword in _NESTING:
            loose[keyword] = _nested(value)
        elif keyword in _NAMING and isinstance(value, Mapping):
            loose[keyword] = {name: _nested(own) for name, own in value.items()}
        elif _is_enforceable(keyword, value):
            loose[keyword] = value
    if "oneOf" in schema and "anyOf" not in schema:
        loose["anyOf"] = _nested(schema["oneOf"])
    if schema.get("patternProperties"):  # Those would now count as additional.
        loose["additionalProperties"] = True
    if schema.get("nullable") is True and isinstance(loose.get("type"), str):  # OpenAPI's way.
        loose["type"] = [loose["type"], "null"]
    return loose


def _nested(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_nested, value))
    if not isinstance(value, Mapping):
        return value
    is_nothing = value.get("not") in ({}, True)  # zod writes an optional as this, or its value.
    return False if is_nothing else enforceable(value)


def _is_enforceable(keyword: str, value: Any) -> bool:
    if keyword == "type":
        return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
    if keyword == "$ref":
        return isinstance(value, str) and (value == "#" or value.startswith("#/"))
    if keyword in _TRIED:
        text = json.dumps({keyword: value})
        return len(text) <= _LONGEST_TRIED and not may_force_much(text) and _compiles(text)
    return keyword in _KEPT


@lru_cache(maxsize=4096)
def _compiles(schema: str) -> bool:
    from llguidance import LLMatcher  # The engine imports without it.

    return not LLMatcher.validate_grammar("start: " + json_rule(json.loads(schema)))
