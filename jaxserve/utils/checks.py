"""Checks of values that users supply. NumPy's scalars pass; booleans are not numbers."""

import os
import re
import reprlib
from numbers import Integral, Real
from typing import Any

from jaxserve.errors import InputFileError

_URL = re.compile(r"[a-zA-Z][\w+.-]+:/")  # `Path` drops the second slash.


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def require_local(path: str | os.PathLike[str]) -> None:
    """For somewhere to write. `gs://bucket` would become the local folder `gs:`."""
    if _URL.match(os.fspath(path)):
        raise InputFileError(f"{path} is a URL: name a local path, or mount the bucket")


def brief(value: Any) -> str:
    """A repr short enough for an error message, however large the value."""
    return reprlib.repr(value)
