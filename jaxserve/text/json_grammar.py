"""Grammars for JSON, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from jaxserve.requests.structured_outputs import StructuredOutputsParams

# Enough to indent. With no bound, a model can write spaces until its tokens run out.
_WHITESPACE = r"[ \t\r\n]{1,24}"

Schema = Mapping[str, Any]


def json_rule(schema: Schema, whitespace: str | None = None, is_compact: bool = False) -> str:
    """The right side of a rule. The schema is its own root, so its `$ref`s keep their meaning."""
    options: dict[str, Any] = {"whitespace_pattern": whitespace or _WHITESPACE}
    if is_compact:
        options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if isinstance(own := schema.get("x-guidance"), Mapping):  # llguidance's errors advise these.
        options |= {key: own[key] for key in ("coerce_one_of", "lenient") if key in own}
    return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)


def structure_rule(structure: StructuredOutputsParams) -> str:
    """For one that gives `json` or `json_object`."""
    schema: Any = {"type": "object"} if structure.json is None else structure.json
    if isinstance(schema, str) and not isinstance(schema := json.loads(schema), dict):
        raise ValueError("a schema must be a JSON object")
    return json_rule(schema, structure.whitespace_pattern, structure.disable_any_whitespace)
