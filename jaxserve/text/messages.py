"""Chat messages as clients send them, turned into what chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from jaxserve.checks import brief
from jaxserve.errors import RequestError

Message = Mapping[str, Any]


def for_template(message: Message) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("messages", "must each be an object with a role")
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = plain_content(message)
    if calls := plain.pop("tool_calls", None):  # Some templates take an empty list for a call.
        if not isinstance(calls, list):
            raise RequestError("messages", f"must hold tool_calls as a list, not {brief(calls)}")
        plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    return plain


def plain_content(message: Message) -> str:
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool"):
        return ""
    if isinstance(content, list):
        texts = list(map(_text_of_part, content))
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    if not isinstance(content, str):
        raise RequestError("messages", "must each have content: a string, or a list of text parts")
    return content


def _text_of_part(part: Any) -> Any:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": text}:
            return text
        case {"type": "refusal", "refusal": text}:
            return text
    return part


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    """The API has arguments as JSON text, and templates write them as JSON again."""
    try:
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        return {**call, "function": {**call["function"], "arguments": arguments}}
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError):
        problem = f"hold a tool call without a function that has JSON arguments: {brief(call)}"
        raise RequestError("messages", problem) from None
