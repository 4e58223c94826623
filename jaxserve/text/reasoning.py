"""Thinking between `<think>` and `</think>`, at the start of a reply."""

import enum
from collections.abc import Callable

from jaxserve.text.reader import Reader, Waiting

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Thinking(enum.Enum):
    NEVER = enum.auto()
    MAY = enum.auto()
    BEGUN = enum.auto()

    @staticmethod
    def after(prompt: str) -> "Thinking":
        """A chat template may open the thought for the model, or open and close it."""
        ending = prompt.rstrip()
        if ending.endswith(THINK_CLOSE):
            return Thinking.NEVER
        return Thinking.BEGUN if ending.endswith(THINK_OPEN) else Thinking.MAY


def read_thought(
    reader: Reader, thinking: Thinking, emit: Callable[[str], None], call_opening: str | None
) -> Waiting[None]:
    """Models go from a thought straight to a tool call too, with no end to the thought."""
    if thinking is Thinking.NEVER:
        return
    space = yield from reader.take_run()
    if not ((yield from reader.take(THINK_OPEN)) or thinking is Thinking.BEGUN):
        reader.text = space + reader.text
        return
    endings = [THINK_CLOSE, call_opening] if call_opening else [THINK_CLOSE]
    while True:
        ending = yield from reader.pass_until(endings, emit)
        space = yield from reader.take_run()
        if ending != call_opening:
            return
        if (yield from reader.sees("{")):
            return (yield from _read_last_calls(reader, ending + space, emit))
        emit(ending + space)  # The thought only mentions it.


def _read_last_calls(reader: Reader, opening: str, emit: Callable[[str], None]) -> Waiting[None]:
    """Calls are left to be read only if the reply ends with them. Otherwise they were drafts."""
    pieces = [opening]
    is_closed = yield from reader.pass_until([THINK_CLOSE], pieces.append)
    rest = "".join(pieces)
    if not is_closed and rest.rstrip().endswith(("}", opening.rstrip().removeprefix("<"))):
        reader.text = rest
    else:
        emit(rest)
        yield from reader.take_run()
