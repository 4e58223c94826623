"""Grammars for JSON, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from jaxserve.requests.structured_outputs import StructuredOutputsParams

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


def form_rule(form: StructuredOutputsParams) -> str:
    """For one that gives `json` or `json_object`."""
    schema: Any = {"type": "object"} if form.json is None else form.json
    if isinstance(schema, str) and not isinstance(schema := json.loads(schema), dict):
        raise ValueError("a schema must be a JSON object")
    return json_rule(schema, form.whitespace_pattern, form.disable_any_whitespace)


def arguments_grammar(parameters: Schema | None) -> str:
    return f"start: {_arguments_rule(parameters)}"


def calls_grammar(tools: Mapping[str, Schema | None], is_parallel: bool) -> str:
    """One call or more, each a JSON object on a line of its own."""
    start = r'start: call ("\n" call)*' if is_parallel else "start: call"
    return "\n".join([start, *_call_rules(tools, "parameters")])


def bare_calls_or_text_grammar(tools: Mapping[str, Schema | None], tag: str) -> str:
    """Calls as `calls_grammar` has them, perhaps after a `tag`, or a text that opens with none."""
    names = "|".join("".join(rf"\x{{{ord(letter):x}}}" for letter in name) for name in tools)
    untagged = "" if tag.startswith("<[") else f" & ~({tag} /(?s:.*)/)"
    rules = [
        rf"start: {tag}? call (/[;\n] ?/ call)* | TEXT",
        rf'TEXT: /(?s:.+)/ & ~/\s*\{{\s*"name"\s*:\s*"({names})"(?s:.*)/{untagged}',
    ]
    return "\n".join([*rules, *_call_rules(tools, "parameters")])


def tagged_calls_grammar(
    tools: Mapping[str, Schema | None], opening: str, closing: str, *others: str
) -> str:
    """Any text, with the `others` symbols in it, in which whatever follows `opening` is a call."""
    lead = "lead" if opening.startswith("<[") else "lead[lazy]"
    special = "".join(f" | TEXT {symbol}" for symbol in others if symbol.startswith("<["))
    rules = [
        rf'start: (lead "\n"? call "\n"? {closing}{special})* TEXT',
        f"{lead}: TEXT {opening}",
        "TEXT: /(?s:.*)/",
    ]
    return "\n".join([*rules, *_call_rules(tools, "arguments")])


def calls_or_json_grammar(
    tools: Mapping[str, Schema | None],
    answer: StructuredOutputsParams,
    opening: str,
    closing: str | None,
) -> str:
    """Calls, each between two symbols or all after one, or else an answer in JSON."""
    calls, key = rf"{opening} call (/[;\n] ?/ call)*", "parameters"
    if closing:
        calls, key = rf'({opening} "\n"? call "\n"? {closing} "\n"?)+', "arguments"
    return "\n".join(
        [f"start: answer | {calls}", f"answer: {form_rule(answer)}", *_call_rules(tools, key)]
    )


def _call_rules(tools: Mapping[str, Schema | None], arguments_key: str) -> list[str]:
    rules, calls = [], []
    for index, (name, parameters) in enumerate(tools.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "{arguments_key}": ')
        calls.append(f'{opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_arguments_rule(parameters)}")
    return [*rules, "call: " + " | ".join(calls)]


def _arguments_rule(parameters: Schema | None) -> str:
    schema = dict(parameters or {})
    keywords = {key for key, value in schema.items() if value is not False}
    if keywords <= _ANNOTATIONS and not (schema.get("properties") or schema.get("required")):
        return '"{}"'
    return json_rule({"type": "object"} | schema)
