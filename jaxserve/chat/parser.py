"""Splits a reply into reasoning, text and tool calls, however its text is cut."""

import secrets
import string
from collections.abc import Callable

from jaxserve.chat.events import CallArguments, CallStart, End, Event, Reasoning, Text
from jaxserve.chat.messages import CALL_ID_LENGTH
from jaxserve.chat.reader import Reader, Waiting

Section = Callable[["ReplyParser"], Waiting[None]]
"""Reads one part of a reply, such as its thought, from `reader`, and adds what it finds."""


class ReplyParser:
    """Parses one completion.

    Args:
        sections: run one after another. Whatever they leave is text.
        is_parallel: whether calls after the first are kept.
    """

    def __init__(self, sections: list[Section], is_parallel: bool = True) -> None:
        self.reader, self.num_calls = Reader(), 0
        self._is_parallel = is_parallel
        self._events: list[Event] = []
        self._progress = self._read(sections)

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """The events that this text settles. The last text comes with a `finish_reason`."""
        self.reader.text += text
        self.reader.has_ended = finish_reason is not None
        next(self._progress)
        events, self._events = self._events, []
        if finish_reason is not None:
            events.append(End(finish_reason, has_calls=self.num_calls > 0))
        return events

    def add_reasoning(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))

    def add_text(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def add_call(self, name: str, arguments: str) -> None:
        if self._is_parallel or not self.num_calls:
            self._events.append(CallStart(self.num_calls, _call_id(), name))
        self.num_calls += 1
        self.add_arguments(arguments)

    def add_arguments(self, text: str) -> None:
        if text and (self._is_parallel or self.num_calls == 1):
            self._events.append(CallArguments(self.num_calls - 1, text))

    def _read(self, sections: list[Section]) -> Waiting[None]:
        for section in sections:
            yield from section(self)
        yield from self.reader.pass_rest(self.add_text)


def _call_id() -> str:
    letters = string.ascii_letters + string.digits
    return "".join(secrets.choice(letters) for _ in range(CALL_ID_LENGTH))
