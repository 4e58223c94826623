"""A trace file's rows, from JSON Lines or from CSV as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.checks import brief
from jaxserve.errors import InputFileError
from jaxserve.json_records import parse_records, read_text
from jaxserve.traces.recorded import without_cut_lines

_FIELDS = ("input_length", "output_length", "hash_ids", "block_size", "prompt", "messages")
TIME_FIELDS = {"timestamp": 1, "timestamp_ms": 1, "timestamp_s": 1000}
"""With the milliseconds in each one's unit."""
_BY_LETTERS = {name.replace("_", ""): name for name in (*_FIELDS, *TIME_FIELDS)}
# As Azure's and BurstGPT's traces and OpenAI's usage name them.
_BY_LETTERS |= {
    f"{word}tokens": "input_length" for word in ("context", "request", "prompt", "input")
}
_BY_LETTERS |= {
    f"{word}tokens": "output_length" for word in ("generated", "response", "completion", "output")
}
_BURSTGPT = {"timestamp", "requesttokens", "responsetokens"}
# Columns that we don't read, and that may hold what a trace would otherwise be taken to lack.
_LIKE_A_TIME = re.compile(r"time|arriv|created|^date|^(start|sent|received)|^ts$|^t$|epoch")
_LIKE_AN_OUTPUT = re.compile(
    r"(output|completion|response|reply|generat|decode|new|max).*(tok|len)|tok.*(out|gen)|^osl$"
)
_CONTENT = {"input_length", "prompt", "messages"}
_MOST_TITLE_LINES = 50


class Row(NamedTuple):
    place: str
    values: dict[str, Any]
    """By field. Empty cells and other columns are left out."""
    has_english_numbers: bool
    """Whether a point can only be a decimal point."""


def read_rows(path: Path) -> Iterator[Row]:
    text = read_text(path)
    if re.match(r"\s*(\[\s*)?\{", text):
        for place, record in parse_records(without_cut_lines(text, path), path):
            yield Row(place, _values(_fields(record, place), record.values()), True)
    else:
        yield from _table_rows(text, path)


def _table_rows(text: str, path: Path) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # A prompt may be a book.
    lines = io.StringIO(text)
    first, delimiter, header = _find_header(lines, path)
    fields = named = _fields(header, f"{path} line {first}")
    if is_burstgpt := set(map(_letters, header)) >= _BURSTGPT:
        fields = ["timestamp_s" if field == "timestamp" else field for field in fields]
    reader, number = (
        csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True),
        first,
    )
    try:
        for cells in reader:
            place, number = f"{path} line {number + 1}", first + reader.line_num
            if any(map(str.strip, cells[len(fields) :])):
                raise InputFileError(f"{place} has more cells than the header: is a quote missing?")
            if any(map(str.strip, cells)) and list(map(_field, cells)) != named:
                values = _values(fields, cells)
                if not (is_burstgpt and values.get("input_length") == "0"):  # One that failed.
                    yield Row(place, values, delimiter == ",")
    except csv.Error as error:
        raise InputFileError(f"{path} line {number + 1} is not valid CSV: {error}") from error


def _find_header(lines: io.StringIO, path: Path) -> tuple[int, str, list[str]]:
    """The first line that names a column of lengths or of text, and what separates its cells."""
    for number, line in enumerate(islice(lines, _MOST_TITLE_LINES), 1):
        splits = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in ",;\t|"}
        delimiter = max(splits, key=lambda d: sum(map(bool, map(_field, splits[d]))))
        if _CONTENT.intersection(map(_field, splits[delimiter])):
            return number, delimiter, splits[delimiter]
    raise InputFileError(
        f"{path} line 1 starts neither JSON Lines nor a table with a header "
        "that names input_length, prompt or messages"
    )


def _fields(names: Iterable[str], place: str) -> list[str | None]:
    fields = list(map(_field, names := list(names)))
    for name, field in zip(names, fields, strict=True):
        if field and fields.count(field) > 1:
            raise InputFileError(f"{place} has {field} twice")
        if (
            field is None
            and not TIME_FIELDS.keys() & fields
            and _LIKE_A_TIME.search(_letters(name))
        ):
            raise InputFileError(
                f"{place} has {brief(name)}: name it timestamp, or timestamp_s, or leave it out"
            )
        if (
            field is None
            and "output_length" not in fields
            and _LIKE_AN_OUTPUT.search(_letters(name))
        ):
            raise InputFileError(
                f"{place} has {brief(name)}: name it output_length, or leave it out"
            )
    return fields


def _field(name: str) -> str | None:
    """`Input Length (tokens)` is input_length."""
    letters = _letters(name)
    return _BY_LETTERS.get(letters) or _BY_LETTERS.get(letters.removesuffix("tokens"))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:99].lower())


def _values(fields: list[str | None], cells: Iterable[Any]) -> dict[str, Any]:
    return {
        field: cell
        for field, cell in zip(fields, cells, strict=False)
        if field and cell is not None and (not isinstance(cell, str) or cell.strip())
    }
