"""Chat messages as clients send them, turned into what chat templates expect."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.utils.checks import brief

Message = Mapping[str, Any]
CALL_ID_LENGTH = 9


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
    # gpt-oss's template wants it by this name, and refuses it beside both content and calls.
    if plain.get("reasoning_content") and not (plain["content"] and calls):
        plain.setdefault("thinking", plain["reasoning_content"])
    return plain


def for_strict_template(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's wants call ids of 9 letters or digits, and others arguments that are an object."""

    def plain_call(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments := call["function"]["arguments"], Mapping):
            call = call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}
        return with_short_id(call, "id")

    def with_short_id(holder: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in holder:
            return holder
        digest = hashlib.sha256(ascii(holder[key]).encode()).hexdigest()
        return holder | {key: digest[:CALL_ID_LENGTH]}

    if "tool_calls" in message:
        message = message | {"tool_calls": list(map(plain_call, message["tool_calls"]))}
    return with_short_id(message, "tool_call_id")


def with_every_part(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """gpt-oss's template fails on a tool with no description, and others with no parameters."""
    if not isinstance(function := tool.get("function"), Mapping):
        return tool
    nothing = {"type": "object", "properties": {}}
    return {**tool, "function": {"description": "", "parameters": nothing, **function}}


def plain_content(message: Message) -> str:
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool", "function"):
        content = message.get("refusal") or ""
    if isinstance(content, list):
        texts = list(map(_text_of_part, content))
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    if not isinstance(content, str):
        raise RequestError("messages", "must each have content: a string, or text and image parts")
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
            with suppress(ValueError):  # A call that `max_tokens` cut short stays as it is.
                arguments = json.loads(arguments)
        return {**call, "function": {**call["function"], "arguments": arguments}}
    except (TypeError, KeyError, AttributeError, RecursionError):
        problem = f"hold a tool call without a function: {brief(call)}"
        raise RequestError("messages", problem) from None
