"""Carries a conversation's images through the fitting of its messages, which works on text.

Each image is a secret mark in its message's text. Only the template sees parts again.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from jaxserve.chat.history import Conversation
from jaxserve.chat.messages import Message, plain_content
from jaxserve.errors import RequestError

_IMAGE_TYPES = "image_url", "input_image", "image_pil", "image"
_SOURCE_KEYS = "image_url", "image_pil", "image", "url"


class ImageRules(NamedTuple):
    """What a model makes of images."""

    check_count: Callable[[int], None]
    """Refuses more than it takes, before its template fails on them."""
    tokens: Sequence[str] = ()
    """The spellings that only the template may write, since each must have an image."""


def _refuse_any(count: int) -> None:
    if count:
        raise RequestError("messages", "can hold only text here, and not an image")


NO_IMAGES = ImageRules(_refuse_any)


def is_image(part: Any) -> bool:
    """vLLM lets a part leave out its type."""
    if not isinstance(part, Mapping):
        return False
    return part["type"] in _IMAGE_TYPES if "type" in part else bool(part.keys() & _SOURCE_KEYS)


def holds_image(content: Any) -> bool:
    """At any depth, in the messages or the parts of any wire format."""
    return isinstance(content, list) and any(
        is_image(each) or holds_image(each.get("content")) or holds_image(each.get("output"))
        for each in content
        if isinstance(each, Mapping)
    )


class ImageMarks:
    def __init__(self) -> None:
        self.sources: list[Any] = []
        self._secret = f"g{secrets.token_hex(8)}"  # With one g, it can't overlap itself.

    def marked(self, message: Message) -> Message:
        """Texts that follow each other become one, so a control token split among them is seen."""
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not (isinstance(parts, list) and any(map(is_image, parts))):
            return message
        if message.get("role") not in ("user", "tool"):
            raise RequestError("messages", "can hold an image only from a user or a tool")
        pieces: list[str] = []
        for part in parts:
            if is_image(part):
                pieces.append(f"{self._secret}{len(self.sources)}{self._secret}")
                self.sources.append(_source_of(part))
            else:
                pieces.append(plain_content({"role": "user", "content": [part]}))
        return {**message, "content": "".join(pieces)}

    def sources_in(self, conversation: Conversation) -> list[Any]:
        """In the order that the fitted conversation has them."""
        marks = (turn["content"].split(self._secret)[1::2] for turn in conversation)
        return [self.sources[int(index)] for found in marks for index in found]

    def with_parts(self, conversation: Conversation, is_for_all: bool) -> Conversation:
        """A message with no image keeps its string, unless parts are for all."""
        return [
            turn | {"content": self._parts(turn["content"])}
            if is_for_all or self._secret in turn["content"]
            else turn
            for turn in conversation
        ]

    def _parts(self, content: str) -> list[dict[str, str]]:
        return [
            {"type": "image"} if place % 2 else {"type": "text", "text": piece}
            for place, piece in enumerate(content.split(self._secret))
            if piece or not content
        ]


@lru_cache(maxsize=16)
def reads_only_parts(template: str) -> bool:
    """Some processors' templates write nothing for content that is a string."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def shows(content: Any) -> bool:
        with suppress(Exception):
            chat: Any = [{"role": "user", "content": content}]
            return "p0p" in render_jinja_template([chat], chat_template=template)[0][0]
        return False

    return not shows("p0p") and shows([{"type": "text", "text": "p0p"}])


def _source_of(part: Mapping[str, Any]) -> Any:
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    if source is None:
        raise RequestError("messages", "can't hold an image with no URL: the server keeps no files")
    return source
