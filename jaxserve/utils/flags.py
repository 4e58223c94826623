"""Says, in a parameter's or a field's `Annotated` type, how the command line spells it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    help: str | None = None
    metavar: str | None = None
    name: str | None = None
    """By default the parameter's, with hyphens."""
    short: str | None = None
    least: float | None = None
    most: float = math.inf
    parse: Callable[[Any], Any] | None = None
    """From the text that was given, or the list of them, to the value."""
    is_positional: bool = False


NOT_A_FLAG = Flag(name="")


def argument(help: str, metavar: str) -> Flag:
    return Flag(help, metavar, is_positional=True)


def count(help: str, name: str | None = None, least: int = 1) -> Flag:
    return Flag(help, "N", name, least=least)
