"""Reads a file of JSON objects: one on each line, or all in one array."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxserve.errors import InputFileError
from jaxserve.utils.checks import brief

Records = Iterator[tuple[str, dict[str, Any]]]
"""Each object, after where it stands, for use in messages."""


def read_records(path: Path) -> Records:
    return parse_records(read_text(path), path)


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise InputFileError(f"can't read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputFileError(f"{path} is not UTF-8, at byte {error.start}") from error


def parse_records(text: str, path: Path) -> Records:
    if text.lstrip().startswith("["):
        records = [(f"{path} item {n}", item) for n, item in enumerate(_parse(text, str(path)), 1)]
    else:
        lines = enumerate(text.split("\n"), 1)
        placed = ((f"{path} line {number}", line) for number, line in lines if line.strip())
        records = [(place, _parse(line, place)) for place, line in placed]
    for place, record in records:
        if not isinstance(record, dict):
            raise InputFileError(f"{place} must be a JSON object, not {brief(record)}")
        yield place, record


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputFileError(f"{place} is not valid JSON: {error}") from error
