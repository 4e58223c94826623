"""Fits a conversation to a chat template. Templates skip, with no word, what they don't expect."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.utils.checks import brief

Turn = dict[str, Any]
Conversation = list[Turn]
Template = Callable[[Conversation], str]

_CALL = {
    "id": "a" * 9,
    "type": "function",
    "function": {"name": "c0c", "arguments": {"c0c": "c0c"}},
}


def with_calls_shown(template: Template, conversation: Conversation) -> Conversation:
    """Earlier tool calls, in the first form that the template writes out."""
    if not any(turn.get("tool_calls") for turn in conversation):
        return conversation
    form = _form_for_calls(template)
    return [form(turn) if turn.get("tool_calls") else turn for turn in conversation]


def with_no_message_lost(
    template: Template, conversation: Conversation, roles: list[str]
) -> Conversation:
    """For a template that shows only one, system messages are joined. `roles` are the caller's."""
    if not (lost := _lost(template, conversation)):
        return conversation
    if all(conversation[index]["role"] in ("system", "developer") for index in lost):
        joined = with_one_system_message(conversation)
        if not _lost(template, joined):
            return joined
    place = f"the role {brief(roles[lost[0]])} at index {lost[0]}"
    raise RequestError(
        "messages", f"have {place}, where the chat template drops it: try the role 'user'"
    )


def _form_for_calls(template: Template) -> Callable[[Turn], Turn]:
    asking = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    has_rendered = False
    for form in (dict, _with_text_arguments):
        with suppress(Exception):
            text = template([{"role": "user", "content": "?"}, form(asking)])
            if "c0c" in text:
                return form
            has_rendered = True
    return _with_calls_as_content if has_rendered else dict


def _with_text_arguments(turn: Turn) -> Turn:
    def as_text(function: Turn) -> Turn:
        arguments = function["arguments"]
        return function | {
            "arguments": arguments if isinstance(arguments, str) else _json(arguments)
        }

    calls = [call | {"function": as_text(call["function"])} for call in turn["tool_calls"]]
    return turn | {"tool_calls": calls}


def _with_calls_as_content(turn: Turn) -> Turn:
    """As the models with such templates write them."""
    functions = (call["function"] for call in turn["tool_calls"])
    calls = ({key: function.get(key) for key in ("name", "arguments")} for function in functions)
    parts = [turn["content"], *(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_one_system_message(conversation: Conversation) -> Conversation:
    own = [turn for turn in conversation if turn["role"] in ("system", "developer")]
    others = [turn for turn in conversation if turn["role"] not in ("system", "developer")]
    content = "\n\n".join(turn["content"] for turn in own)
    return [own[0] | {"content": content}, *others] if own else others


def _lost(template: Template, conversation: Conversation) -> list[int]:
    lost = _not_shown(template, conversation)
    # Some write the system's message only beside a user's last, and so not after a tool's result.
    if 0 in lost and not _not_shown(template, [conversation[0], {"role": "user", "content": "?"}]):
        lost.remove(0)
    return lost


def _not_shown(template: Template, conversation: Conversation) -> list[int]:
    """An assistant's messages aren't checked: a template may rightly shorten those."""
    checked = {i for i, t in enumerate(conversation) if t["content"] and t["role"] != "assistant"}
    probe = [
        turn | {"content": turn["content"] and f"m{index}m" * (index in checked)}
        for index, turn in enumerate(conversation)
    ]
    try:
        shown = {int(index) for index in re.findall(r"m(\d{1,9})(?=m)", template(probe), re.I)}
    except Exception:  # It reads the contents, and so doesn't skip them.
        return []
    return sorted(checked - shown)
