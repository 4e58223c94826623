"""Type checks for values that users supply. NumPy's scalars pass; booleans are not numbers."""

import reprlib
from numbers import Integral, Real
from typing import Any


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def brief(value: Any) -> str:
    """A repr short enough for an error message, however large the value."""
    return reprlib.repr(value)
