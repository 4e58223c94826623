"""A trace file's rows, from JSON Lines or from CSV as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.errors import InputFileError
from jaxserve.traces.columns import field_of, fields_of, is_burstgpt
from jaxserve.traces.recorded import without_cut_lines
from jaxserve.utils.json_records import parse_records, read_text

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
            values = _values(fields_of(record, place), record.values())
            if not _has_failed(values, record):
                yield Row(place, values, True)
    else:
        yield from _table_rows(text, path)


def _table_rows(text: str, path: Path) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # A prompt may be a book.
    lines = io.StringIO(text)
    first, delimiter, header = _find_header(lines, path)
    fields, named = fields_of(header, f"{path} line {first}"), list(map(field_of, header))
    reader, number = (
        csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True),
        first,
    )
    try:
        for cells in reader:
            place, number = f"{path} line {number + 1}", first + reader.line_num
            if any(map(str.strip, cells[len(fields) :])):
                raise InputFileError(f"{place} has more cells than the header: is a quote missing?")
            if any(map(str.strip, cells)) and list(map(field_of, cells)) != named:
                values = _values(fields, cells)
                if not _has_failed(values, header):
                    yield Row(place, values, delimiter == ",")
    except csv.Error as error:
        raise InputFileError(f"{path} line {number + 1} is not valid CSV: {error}") from error


def _find_header(lines: io.StringIO, path: Path) -> tuple[int, str, list[str]]:
    """The first line that names a column of lengths or of text, and what separates its cells."""
    for number, line in enumerate(islice(lines, _MOST_TITLE_LINES), 1):
        splits = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in ",;\t|"}
        delimiter = max(splits, key=lambda d: sum(map(bool, map(field_of, splits[d]))))
        if _CONTENT.intersection(map(field_of, splits[delimiter])):
            return number, delimiter, splits[delimiter]
    raise InputFileError(
        f"{path} line 1 starts neither JSON Lines nor a table with a header "
        "that names input_length, prompt or messages"
    )


def _has_failed(values: dict[str, Any], names: Iterable[str]) -> bool:
    """BurstGPT keeps such requests, with no tokens."""
    length = str(values.get("input_length"))
    return bool(re.fullmatch(r"\s*0([.,]0*)?\s*", length)) and is_burstgpt(names)


def _values(fields: list[str | None], cells: Iterable[Any]) -> dict[str, Any]:
    return {
        field: cell
        for field, cell in zip(fields, cells, strict=False)
        if field and cell is not None and (not isinstance(cell, str) or cell.strip())
    }
