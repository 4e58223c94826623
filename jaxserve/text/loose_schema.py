"""What a grammar can enforce of a schema, for tools that are not `strict`.

Leaving a keyword out only ever allows more, so every value that fits the schema can be written.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from jaxserve.text.grammar_trial import may_force_much
from jaxserve.text.json_grammar import Schema, json_rule

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "number": (int, float),
    "integer": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength"}
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_TRIED = {"format", "pattern", "multipleOf"}  # llguidance takes only some values of these.
_HOLDING_ONE = {"items", "additionalItems", "additionalProperties"}
_HOLDING_A_LIST = {"items", "prefixItems", "anyOf", "allOf"}
_NAMING = {"properties", "$defs", "definitions"}
_LONGEST_TRIED = 2048


def enforceable(schema: Schema) -> dict[str, Any]:
    """A copy with no annotations, and none of the keywords that llguidance would refuse."""
    parts: list[dict[str, Any]] = []
    loose = _loosen(schema, parts)
    for part in parts:
        if "$ref" in part and not isinstance(referred_to(loose, part["$ref"]), dict | bool):
            del part["$ref"]
    return loose


def referred_to(root: Schema, reference: str) -> Any:
    """None if the `$ref` leads nowhere."""
    target: Any = {"#": root}
    try:
        for step in unquote(reference).split("/"):
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def _loosen(schema: Schema, parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds the result, and each schema within it, to `parts`."""
    if "oneOf" in schema and "anyOf" not in schema:
        schema = {**schema, "anyOf": schema["oneOf"]}
    loose: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _HOLDING_A_LIST and isinstance(value, list) and value:
            loose[keyword] = [_nested(own, parts) for own in value]
        elif keyword in _HOLDING_ONE:
            loose[keyword] = _nested(value, parts)
        elif keyword in _NAMING and isinstance(value, Mapping):
            loose[keyword] = {name: _nested(own, parts) for name, own in value.items()}
        elif _is_enforceable(keyword, value):
            loose[keyword] = value
    if schema.get("patternProperties"):  # Those would now count as additional.
        loose["additionalProperties"] = True
    if schema.get("nullable") is True and isinstance(loose.get("type"), str):  # OpenAPI's way.
        loose["type"] = [loose["type"], "null"]
    loose |= _bounds(schema, "integer" if "integer" in _listed(loose.get("type")) else "number")
    _drop_contradictions(loose)
    parts.append(loose)
    return loose


def _nested(value: Any, parts: list[dict[str, Any]]) -> Any:
    if not isinstance(value, Mapping):
        return value if isinstance(value, bool) else {}
    is_nothing = value.get("not") in ({}, True)  # zod writes an optional as this, or its value.
    return False if is_nothing else _loosen(value, parts)


def _is_enforceable(keyword: str, value: Any) -> bool:
    if keyword == "type":
        return bool(value) and all(name in tuple(_TYPES) for name in _listed(value))
    if keyword == "$ref":
        return isinstance(value, str)
    if keyword in _TRIED:
        text = json.dumps({keyword: value})
        return len(text) <= _LONGEST_TRIED and not may_force_much(text) and _compiles(text)
    if keyword in _COUNTS:
        return type(value) is int and value >= 0
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    return keyword == "const" or (keyword == "enum" and isinstance(value, list))


def _drop_contradictions(loose: dict[str, Any]) -> None:
    """Slips that leave no value at all, such as an array's `enum` that was meant for its items."""
    kinds = {kind for name in _listed(loose.get("type", [*_TYPES])) for kind in _TYPES[name]}
    if "enum" in loose and kinds.isdisjoint(map(type, loose["enum"])):
        del loose["enum"]
    if "required" in loose and loose.get("additionalProperties") is False:
        loose["required"] = [n for n in loose["required"] if n in loose.get("properties", ())]


def _bounds(schema: Schema, kind: str) -> dict[str, Any]:
    """llguidance refuses vast ones, as generators write for the whole range of a type."""
    kept: dict[str, Any] = {}
    for keyword in _BOUNDS:
        if isinstance(value := schema.get(keyword), int | float):
            tried = kept | {keyword: value}
            kept = tried if _compiles(json.dumps(tried | {"type": kind})) else kept
    return kept


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@lru_cache(maxsize=4096)
def _compiles(schema: str) -> bool:
    from llguidance import LLMatcher  # The engine imports without it.

    return not LLMatcher.validate_grammar("start: " + json_rule(json.loads(schema)))
