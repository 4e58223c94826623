"""Renders a conversation with a chat template, and loses no message."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from jaxserve.checks import brief
from jaxserve.errors import RequestError
from jaxserve.text.control_tokens import ControlTokens
from jaxserve.text.messages import Message, for_strict_template, for_template

Conversation = list[dict[str, Any]]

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
        own = [m if m["role"] in _APPLICATIONS_ROLES else keep_as_text(m) for m in conversation]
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
        try:
            text = apply(own, **ending)
        except Exception:
            if (plainer := list(map(for_strict_template, own))) == own:
                raise
            text = apply(own := plainer, **ending)
        _refuse_lost_messages(apply, own)
        return text

    try:
        return control_tokens.protect(render) if control_tokens else render(lambda same: same)
    except RequestError:
        raise
    except Exception as error:  # A template is a program, and may raise anything.
        raise RequestError("messages", f"don't suit the chat template: {error}") from error


def _refuse_lost_messages(apply: Callable[[Conversation], str], conversation: Conversation) -> None:
    """Templates skip, with no word, the roles that they don't know."""
    lost = _lost(apply, conversation)
    # Some write the system's message only beside a user's last, and so not after a tool's result.
    if 0 in lost and not _lost(apply, [conversation[0], {"role": "user", "content": "?"}]):
        lost.remove(0)
    if lost:
        role = brief(conversation[lost[0]]["role"])
        problem = f"have the role {role} at index {lost[0]}, where the chat template drops it"
        raise RequestError("messages", problem)


def _lost(apply: Callable[[Conversation], str], conversation: Conversation) -> list[int]:
    """An assistant's messages aren't checked: a template may rightly shorten those."""
    checked = {i for i, m in enumerate(conversation) if m["content"] and m["role"] != "assistant"}
    probe = [m | {"content": f"m{i}m" * (i in checked)} for i, m in enumerate(conversation)]
    try:
        shown = {int(index) for index in re.findall(r"m(\d{1,9})(?=m)", apply(probe), re.I)}
    except Exception:  # It reads the contents, and so doesn't skip them.
        return []
    return sorted(checked - shown)
