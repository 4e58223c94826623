"""Renders a conversation with a chat template, and loses no message."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from jaxserve.chat.history import with_calls_shown, with_no_message_lost, with_one_system_message
from jaxserve.chat.messages import Message, for_strict_template, for_template, with_every_part
from jaxserve.errors import RequestError, StartupError
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.json_records import read_text

_APPLICATIONS_ROLES = "system", "developer", "assistant"
# `apply_chat_template` would take these as its own arguments, not as the template's variables.
_RESERVED_NAMES = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation"),
    *("return_assistant_tokens_mask", "return_dict", "tokenize", "tools"),
}


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    """The prompt for a conversation. The arguments are those of `LLM.chat`.

    The template writes its own special tokens, so encode the result without adding any. Unless the
    tokenizer allows control tokens, only the application's messages and the template spell them.
    """
    hugging_face = tokenizer.hugging_face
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

        def fit_and_apply(apply: Callable[..., str], turns: list[dict[str, Any]]) -> str:
            shown = with_calls_shown(apply, turns, tokenizer)
            named = roles if len(shown) == len(roles) else [turn["role"] for turn in shown]
            return apply(with_no_message_lost(apply, shown, named), **ending)

        try:
            return fit_and_apply(apply, own)
        except Exception:
            plainer = with_one_system_message(list(map(for_strict_template, own)))
            with suppress(Exception):
                fuller = tools and keep_as_text(list(map(with_every_part, tools)))
                return fit_and_apply(partial(apply, tools=fuller), plainer)
            raise

    try:
        if tokenizer.allows_control_tokens:
            return render(lambda same: same)
        return tokenizer.control_tokens.protect(render)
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


def read_chat_template(source: str) -> str:
    """`source` is a template if it has Jinja's syntax in it, and otherwise a file's path."""
    from transformers.utils.chat_template_utils import render_jinja_template

    template = source if _is_jinja(source) else read_text(Path(source).expanduser())
    if not _is_jinja(template):
        raise StartupError(f"{source} holds no Jinja template")
    try:
        render_jinja_template([], chat_template=template)  # With no chats, this only compiles it.
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"the chat template, line {error.lineno}: {error.message}") from error
    return template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
