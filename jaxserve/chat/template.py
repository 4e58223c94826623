"""Renders a conversation with a chat template, and loses no message."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from jaxserve.chat.history import with_calls_shown, with_no_message_lost, with_one_system_message
from jaxserve.chat.images import NO_IMAGES, ImageMarks, ImageRules, reads_only_parts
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


class RenderedChat(NamedTuple):
    text: str
    images: list[Any]
    """URLs or PIL images, in the order of their placeholders."""


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], **options: Any) -> str:
    """For callers that have no use for images."""
    return render_with_images(tokenizer, messages, NO_IMAGES, **options).text


def render_with_images(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    image_rules: ImageRules,
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> RenderedChat:
    """The prompt for a conversation. The keywords are those of `LLM.chat`.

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
    marks, images = ImageMarks(), list[Any]()
    conversation = [for_template(marks.marked(message)) for message in messages]
    image_rules.check_count(len(marks.sources))
    if marks.sources and not tools:  # A processor's template seldom has a place for tools.
        chat_template = chat_template or tokenizer.processor_template
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise RequestError("chat_template_kwargs", "must be a dict")
    variables = dict(chat_template_kwargs or {})
    if clash := _RESERVED_NAMES.intersection(variables):
        raise RequestError("chat_template_kwargs", f"can't set {min(clash)}")

    def render(keep_as_text: Callable[[Any], Any]) -> str:
        template = hugging_face.get_chat_template(chat_template, tools)
        own = [
            _with_outside_text(message, keep_as_text, image_rules.tokens)
            for message in conversation
        ]
        if not re.search("""["']developer["']""", template):
            own = [m | {"role": "system"} if m["role"] == "developer" else m for m in own]

        def apply_to_parts(turns: list[dict[str, Any]], **options: Any) -> str:
            parted = marks.with_parts(turns, is_for_all=reads_only_parts(template))
            return hugging_face.apply_chat_template(parted, **options)

        apply = partial(
            apply_to_parts,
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
            fitted = with_no_message_lost(apply, shown, named)
            images[:] = marks.sources_in(fitted)
            return apply(fitted, **ending)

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
            return RenderedChat(render(lambda same: same), images)
        return RenderedChat(tokenizer.control_tokens.protect(render), images)
    except RequestError:
        raise
    except Exception as error:  # A template is a program, and may raise anything.
        raise RequestError("messages", f"don't suit the chat template: {error}") from error


def _with_outside_text(
    message: dict[str, Any], change: Callable[[Any], Any], image_tokens: Sequence[str]
) -> dict[str, Any]:
    if message["role"] not in _APPLICATIONS_ROLES:
        return change(message)
    for token in image_tokens:  # A model that writes SVG spells <image>.
        spelt = {
            key: text for key, text in message.items() if isinstance(text, str) and token in text
        }
        message = message | {key: text.replace(token, change(token)) for key, text in spelt.items()}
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
