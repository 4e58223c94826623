"""Splits a chat reply into reasoning, content and tool calls, however its text is cut."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxserve.text.reader import Reader, Waiting
from jaxserve.text.reasoning import Thinking, read_thought


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str | None
    """Only in a call's first piece."""
    arguments: str


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    def __init__(
        self, thinking: Thinking, read_answer: "AnswerFormat", call_opening: str | None = None
    ) -> None:
        self.reader, self.num_calls = Reader(), 0
        self._parts = Parts()
        self._progress = self._read(thinking, read_answer, call_opening)

    def feed(self, text: str, is_last: bool) -> Parts:
        """What this text settles."""
        self.reader.text += text
        self.reader.has_ended = is_last
        next(self._progress)
        parts, self._parts = self._parts, Parts()
        return parts

    def add_content(self, text: str) -> None:
        self._parts.content += text

    def add_call(self, name: str, arguments: str) -> None:
        self._parts.calls.append(CallPiece(self.num_calls, name, arguments))
        self.num_calls += 1

    def add_arguments(self, text: str) -> None:
        if self._parts.calls:
            self._parts.calls[-1].arguments += text
        elif text:
            self._parts.calls.append(CallPiece(self.num_calls - 1, None, text))

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _read(
        self, thinking: Thinking, read_answer: "AnswerFormat", call_opening: str | None
    ) -> Waiting[None]:
        yield from read_thought(self.reader, thinking, self._add_reasoning, call_opening)
        yield from read_answer(self)
        yield from read_plain(self)


AnswerFormat = Callable[[ReplyParser], Waiting[None]]
"""Reads what follows the thought. Whatever it leaves is content."""


def read_plain(reply: ReplyParser) -> Waiting[None]:
    yield from reply.reader.pass_rest(reply.add_content)
