"""Grammars for JSON, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

# Enough to indent. With no bound, a model can write spaces until its tokens run out.
_WHITESPACE = r"[ \t\r\n]{1,24}"
_ANNOTATIONS = {"type", "title", "description", "properties", "required", "$schema"}

Schema = Mapping[str, Any]


def json_rule(schema: Schema, whitespace: str | None = None, is_compact: bool = False) -> str:
    """The right side of a rule. The schema is its own root, so its `$ref`s keep their meaning."""
    options: dict[str, Any] = {"whitespace_pattern": whitespace or _WHITESPACE}
    if is_compact:
        options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if isinstance(own := schema.get("x-guidance"), Mapping):  # llguidance's errors advise these.
        options |= {key: own[key] for key in ("coerce_one_of", "lenient") if key in own}
    return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)


def arguments_grammar(parameters: Schema | None) -> str:
    return f"start: {_arguments_rule(parameters)}"


def calls_grammar(tools: Mapping[str, Schema | None], is_parallel: bool) -> str:
    """One call or more, each a JSON object on a line of its own."""
    rules = [r'start: call ("\n" call)*' if is_parallel else "start: call"]
    calls = []
    for index, (name, parameters) in enumerate(tools.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "parameters": ')
        calls.append(f'{opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_arguments_rule(parameters)}")
    return "\n".join([*rules, "call: " + " | ".join(calls)])


def _arguments_rule(parameters: Schema | None) -> str:
    schema = dict(parameters or {})
    keywords = {key for key, value in schema.items() if value is not False}
    if keywords <= _ANNOTATIONS and not (schema.get("properties") or schema.get("required")):
        return '"{}"'
    return json_rule({"type": "object"} | schema)
