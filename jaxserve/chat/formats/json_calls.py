"""A call as `{"name": ..., "arguments": ...}`, which several formats share."""

import json
from collections.abc import Collection

from jaxserve.chat.formats.base import ToolSchemas
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting
from jaxserve.text.json_grammar import Schema, json_rule

_ANNOTATIONS = {"type", "title", "description", "properties", "required", "$schema"}


def read_bare_calls(names: Collection[str], reply: ReplyParser, tag: str = "") -> Waiting[None]:
    """Objects that open the answer, perhaps after a tag. Only a tool's name tells one from JSON."""
    reader = reply.reader
    before = (yield from reader.take_run()) + (yield from reader.take(tag))
    while True:
        source = yield from reader.take_object()
        call = parse_call(source)
        if call is None or call[0] not in names:
            if source or reader.text or not reply.num_calls:
                reply.add_text(before + source)
            return
        reply.add_call(*call)
        before = yield from reader.take_run(" \t\r\n;,")


def parse_call(source: str) -> tuple[str, str] | None:
    """Its name and its arguments, if the text is a call."""
    try:
        call = json.loads(source, strict=False)  # Models write raw line breaks in strings.
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(name, str) and isinstance(arguments, dict):
            return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return None


def call_rules(tools: ToolSchemas, arguments_key: str) -> list[str]:
    """Rules that define `call`: one such object, for any of the tools."""
    rules, calls = [], []
    for index, (name, parameters) in enumerate(tools.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "{arguments_key}": ')
        calls.append(f'{opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {arguments_rule(parameters)}")
    return [*rules, "call: " + " | ".join(calls)]


def arguments_rule(parameters: Schema | None) -> str:
    schema = dict(parameters or {})
    keywords = {key for key, value in schema.items() if value is not False}
    if keywords <= _ANNOTATIONS and not (schema.get("properties") or schema.get("required")):
        return '"{}"'
    return json_rule({"type": "object"} | schema)
