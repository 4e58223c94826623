"""Fits a conversation to a chat template. Templates skip, with no word, what they don't expect."""

import json
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief

Turn = dict[str, Any]
Conversation = list[Turn]
Template = Callable[[Conversation], str]

_PYTHON_OPEN, _PYTHON_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
_CALL = {
    "id": "a" * 9,
    "type": "function",
    "function": {"name": "c0c", "arguments": {"c0c": "c0c"}},
}


def with_calls_shown(
    template: Template, conversation: Conversation, tokenizer: Tokenizer
) -> Conversation:
    """Earlier tool calls, in the first form that the template writes out."""
    if not any(turn.get("tool_calls") for turn in conversation):
        return conversation
    form = _form_for_calls(template)
    if form is None:
        write = _as_python if tokenizer.ids_of([_PYTHON_OPEN]) else _as_tagged_json
        form = partial(_with_calls_as_content, write)
    elif _has_parallel_calls(conversation) and not _shows_a_second_call(template, form):
        conversation = _with_one_call_a_turn(conversation)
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


def _form_for_calls(template: Template) -> Callable[[Turn], Turn] | None:
    """None if the template has no place for calls."""
    asking = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    has_rendered = False
    for form in (dict, _with_text_arguments):
        with suppress(Exception):
            text = template([{"role": "user", "content": "?"}, form(asking)])
            if "c0c" in text:
                return form
            has_rendered = True
    return None if has_rendered else dict


def _has_parallel_calls(conversation: Conversation) -> bool:
    return any(len(turn.get("tool_calls", ())) > 1 for turn in conversation)


def _shows_a_second_call(template: Template, form: Callable[[Turn], Turn]) -> bool:
    """gpt-oss's drops it, and Llama 3's refuses it."""
    second = _CALL | {"function": {"name": "c1c", "arguments": {}}}
    asking = {"role": "assistant", "content": "", "tool_calls": [_CALL, second]}
    with suppress(Exception):
        return "c1c" in template([{"role": "user", "content": "?"}, form(asking)])
    return False


def _with_one_call_a_turn(conversation: Conversation) -> Conversation:
    """Each is followed by its own result, which is found by its id, or else by its place."""
    fitted: Conversation = []
    rest = deque(conversation)
    while rest:
        turn = rest.popleft()
        if len(calls := turn.get("tool_calls", ())) < 2:
            fitted.append(turn)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
        for place, call in enumerate(calls):
            speaker = {"role": turn["role"], "content": ""} if place else turn
            fitted += speaker | {"tool_calls": [call]}, *results[place : place + 1]
        fitted += results[len(calls) :]
    return fitted


def _with_text_arguments(turn: Turn) -> Turn:
    def as_text(function: Turn) -> Turn:
        arguments = function["arguments"]
        return function | {
            "arguments": arguments if isinstance(arguments, str) else _json(arguments)
        }

    calls = [call | {"function": as_text(call["function"])} for call in turn["tool_calls"]]
    return turn | {"tool_calls": calls}


def _with_calls_as_content(write: Callable[[list[Turn]], str], turn: Turn) -> Turn:
    parts = [turn["content"], write([call["function"] for call in turn["tool_calls"]])]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _as_tagged_json(functions: list[Turn]) -> str:
    """As most models with no place for calls in their templates write them."""
    calls = ({key: function.get(key) for key in ("name", "arguments")} for function in functions)
    return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)


def _as_python(functions: list[Turn]) -> str:
    """As LFM2 does."""
    calls = []
    for function in functions:
        keywords = function["arguments"]
        if isinstance(keywords, dict):
            keywords = ", ".join(f"{key}={_json(value)}" for key, value in keywords.items())
        calls.append(f"{function.get('name')}({keywords})")
    return f"{_PYTHON_OPEN}[{', '.join(calls)}]{_PYTHON_CLOSE}"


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
