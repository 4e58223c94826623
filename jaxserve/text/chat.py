"""Renders a conversation with a chat template, and loses no message."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.text.control_tokens import ControlTokens
from jaxserve.text.history import with_calls_shown, with_no_message_lost, with_one_system_message
from jaxserve.text.messages import Message, for_strict_template, for_template

_APPLICATIONS_ROLES = "system", "developer", "assistant"
# `apply_chat_template` would take these as its own arguments, not as the template's variables.
_RESERVED_NAMES = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation"),
    *("return_assistant_tokens_mask", "return_dict", "tokenize", "tools"),
}


def render_chat(
    hugging_face: Any,
    control_tokens: ControlTokens | None,
    messages: Sequence[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    """With `control_tokens`, only the application's messages and the template can spell one."""
    if not (chat_template or hugging_face.chat_template):
        raise RequestError("messages", "need a chat template, and this model has none")
    if add_generation_prompt and continue_final_message:
        raise RequestError("continue_final_message", "needs add_generation_prompt to be false")
    if not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages", "must be a non-empty list")
    conversation = [for_template(message) for message in messages]
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise RequestError("chat_template_kwargs", "must be a dict")
    variables = dict(chat_template_kwargs or {})
    if clash := _RESERVED_NAMES.intersection(variables):
        raise RequestError("chat_template_kwargs", f"can't set {min(clash)}")

    def render(keep_as_text: Callable[[Any], Any]) -> str:
        template = hugging_face.get_chat_template(chat_template, tools)
        own = [_with_outside_text(message, keep_as_text) for message in conversation]
        if not re.search("""["']developer["']""", template):
            own = [m | {"role": "system"} if m["role"] == "developer" else m for m in own]
        apply = partial(
            hugging_face.apply_chat_template,
            chat_template=template,
            tools=keep_as_text(tools),
            tokenize=False,
            **variables | {"documents": keep_as_text(variables.get("documents"))},
        )
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        roles = [message["role"] for message in conversation]

        def fit_and_apply(turns: list[dict[str, Any]]) -> str:
            return apply(
                with_no_message_lost(apply, with_calls_shown(apply, turns), roles), **ending
            )

        try:
            return fit_and_apply(own)
        except Exception:
            plainer = with_one_system_message(list(map(for_strict_template, own)))
            with suppress(Exception):
                return fit_and_apply(plainer)
            raise

    try:
        return control_tokens.protect(render) if control_tokens else render(lambda same: same)
    except RequestError:
        raise
    except Exception as error:  # A template is a program, and may raise anything.
        raise RequestError("messages", f"don't suit the chat template: {error}") from error


def _with_outside_text(message: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    if message["role"] not in _APPLICATIONS_ROLES:
        return change(message)
    if "tool_calls" in message:  # Their arguments often quote a tool's result.
        return message | {"tool_calls": change(message["tool_calls"])}
    return message
