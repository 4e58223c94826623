"""A chat template that the operator supplies."""

from pathlib import Path

import jinja2

from jaxserve.errors import StartupError
from jaxserve.utils.json_records import read_text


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
