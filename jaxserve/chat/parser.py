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
        self._num_finished = 0
        self._events: list[Event] = []
        self._progress = self._read(sections)

    def feed(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """The events that this text settles. The last text comes with a `finish_reason`."""
        self.reader.text += text
        self.reader.has_ended = finish_reason is not None
        self.reader.is_cut_short = finish_reason not in (None, "stop")
        next(self._progress)
        events, self._events = self._events, []
        if finish_reason == "stop" and self._num_finished < self.num_calls:
            finish_reason = "length"  # A stop string cut a call, which no client should run.
        if finish_reason is not None:
            events.append(End(finish_reason, has_calls=self.num_calls > 0))
        return events

    def add_reasoning(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))

    def add_text(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def read_call(self, name: str, arguments: Waiting[bool]) -> Waiting[None]:
        """`arguments` passes them to `add_arguments`, and returns whether they were whole.

        If they weren't, nothing more of the reply is read.
        """
        self._start_call(name)
        is_whole = yield from arguments
        if not is_whole:
            yield from self.reader.pass_rest(lambda part_of_a_tag: None)
        self._num_finished += 1

    def add_call(self, name: str, arguments: str) -> None:
        self._start_call(name)
        self.add_arguments(arguments)
        self._num_finished += 1

    def add_arguments(self, text: str) -> None:
        if not text or not (self._is_parallel or self.num_calls == 1):
            return
        if self._events and isinstance(last := self._events[-1], CallArguments):
            last.text += text
        else:
            self._events.append(CallArguments(self.num_calls - 1, text))

    def _start_call(self, name: str) -> None:
        if self._is_parallel or not self.num_calls:
            self._events.append(CallStart(self.num_calls, _call_id(), name))
        self.num_calls += 1

    def _read(self, sections: list[Section]) -> Waiting[None]:
        for section in sections:
            yield from section(self)
        yield from self.reader.pass_rest(self.add_text)


def _call_id() -> str:
    letters = string.ascii_letters + string.digits
    return "".join(secrets.choice(letters) for _ in range(CALL_ID_LENGTH))
