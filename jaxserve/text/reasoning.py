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


def read_thought(reader: Reader, thinking: Thinking, emit: Callable[[str], None]) -> Waiting[None]:
    if thinking is Thinking.NEVER:
        return
    space = yield from reader.take_run()
    if (yield from reader.take(THINK_OPEN)) or thinking is Thinking.BEGUN:
        yield from reader.pass_until(THINK_CLOSE, emit)
        yield from reader.take_run()
    else:
        reader.text = space + reader.text
