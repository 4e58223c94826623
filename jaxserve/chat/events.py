"""What a chat turn yields, in the order of its text. A wire format has only to write these."""

from dataclasses import dataclass


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    """The model calls a tool. Its arguments follow."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class CallArguments:
    """More of a call's arguments, which add up to a JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class End:
    finish_reason: str
    """As `CompletionOutput` has it."""
    has_calls: bool


Event = Reasoning | Text | CallStart | CallArguments | End
