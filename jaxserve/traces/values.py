"""Numbers and times as people write them. What could mean two things is refused."""

import math
import re
from collections.abc import Sequence
from datetime import UTC
from decimal import Decimal, InvalidOperation

from dateutil import parser

from jaxserve.errors import InputFileError
from jaxserve.traces.columns import TIME_FIELDS
from jaxserve.traces.rows import Row
from jaxserve.utils.checks import brief, is_number

_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_DAY_AND_MONTH = re.compile(r"\s*(\d\d?)([/.-])(\d\d?)\2\d{2,4}\b")
_SECONDS_SINCE_1970 = 1e9, 4e9
_SPREADSHEET_DAYS = 36526, 73051  # The years 2000 to 2099.
_MOST_DAYS = 366
_DIGITS_OF_A_DATE = re.compile(r"20\d\d(0[1-9]|1[012])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6}|\d{9})?")
_TIME_OF_DAY = re.compile(r"\s*T?\d\d?:\d\d")
_HALF_A_DAY = 12 * 3600


def number(row: Row, field: str) -> float | None:
    """None if it is no number."""
    if not isinstance(value := row.values[field], str):
        return float(value) if is_number(value) and abs(value) < 1e300 else None
    text = re.sub(r"^'|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", value.strip())
    whole = re.sub(r"[.,]\d*$", "", text) if {".", ","} <= set(text) else text
    if grouped := _GROUPED.fullmatch(whole):
        if grouped[2] or whole != text or (row.has_english_numbers and grouped[1] == ","):
            text = text.replace(grouped[1], "")
        elif not row.has_english_numbers:
            raise InputFileError(
                f"{row.place}: {field} {text} may have decimals or thousands; "
                "save it with no thousands separator, and not with three decimals"
            )
    try:
        exact = Decimal(text.replace(",", "."))
    except InvalidOperation:
        return None
    if exact.is_finite() and int(exact.as_tuple().exponent) > 3 and field in TIME_FIELDS:
        raise InputFileError(f"{row.place}: {field} {text} has lost digits; save it in full")
    return float(exact) if exact.is_finite() and math.isfinite(exact) else None


def count(row: Row, field: str, least: int) -> int | None:
    if field not in row.values:
        return None
    if (value := number(row, field)) is None or not (value.is_integer() and least <= value < 2**31):
        given = brief(row.values[field])
        raise InputFileError(
            f"{row.place}: {field} must be a whole number from {least}, not {given}"
        )
    return int(value)


def seconds_from_start(rows: Sequence[Row]) -> list[float]:
    """All 0 if the trace has no times."""
    field = next((name for row in rows for name in TIME_FIELDS if name in row.values), None)
    if field is None:
        return [0.0] * len(rows)
    if lacking := next((row for row in rows if field not in row.values), None):
        raise InputFileError(f"{lacking.place} has no {field}, and other lines have")
    times = _dates(rows, field) if number(rows[0], field) is None else _numbers(rows, field)
    start = min(times)
    return [round(time - start, 6) for time in times]


def _numbers(rows: Sequence[Row], field: str) -> list[float]:
    values = []
    for row in rows:
        if (value := number(row, field)) is None:
            given = brief(row.values[field])
            raise InputFileError(
                f"{row.place}: {field} must be a number like the first, not {given}"
            )
        values.append(value)
    if field == "timestamp" and _SECONDS_SINCE_1970[0] < min(values) < _SECONDS_SINCE_1970[1]:
        raise InputFileError(
            f"{rows[0].place}: timestamp is in milliseconds, but this looks like seconds "
            "since 1970; name it timestamp_s or timestamp_ms"
        )
    first, last = min(values), max(values)
    if all(_DIGITS_OF_A_DATE.fullmatch(f"{value:.0f}") for value in values):
        raise InputFileError(
            f"{rows[0].place}: {field} {values[0]:.0f} looks like a date; "
            "write it as 2026-01-31 14:05:09"
        )
    if last * TIME_FIELDS[field] / 1000 > _SECONDS_SINCE_1970[1]:
        unit = "seconds" if field == "timestamp_s" else "milliseconds"
        raise InputFileError(
            f"{rows[values.index(last)].place}: {field} is in {unit}, "
            f"but {last:.0f} looks like a smaller unit, such as microseconds"
        )
    is_days = _SPREADSHEET_DAYS[0] <= first < last < min(first + _MOST_DAYS, _SPREADSHEET_DAYS[1])
    if field == "timestamp" and is_days:
        raise InputFileError(
            f"{rows[0].place}: timestamp is in milliseconds, but {values[0]} looks like a "
            "spreadsheet's days; format the column as dates, or name it timestamp_ms"
        )
    return [value * TIME_FIELDS[field] / 1000 for value in values]


def _dates(rows: Sequence[Row], field: str) -> list[float]:
    day_first, times, has_zone = _is_day_first(rows, field), [], None
    for row in rows:
        try:
            text = row.values[field]
            # dateutil would make a date of a plain number, and hours of a spreadsheet's 12:34.5.
            if number(row, field) is not None or re.fullmatch(r"\s*\d+:\d+[.,]\d+\s*", text):
                raise ValueError(text)
            time = parser.parse(text, dayfirst=day_first and bool(_DAY_AND_MONTH.match(text)))
        except (ValueError, TypeError, OverflowError):
            raise InputFileError(
                f"{row.place}: {field} must be milliseconds throughout, or dates such as "
                f"2026-01-31 14:05:09.250, not {brief(row.values[field])}"
            ) from None
        if has_zone not in (None, has_zone := bool(time.tzinfo)):
            raise InputFileError(f"{row.place}: only some of the dates have a time zone")
        times.append(time.replace(tzinfo=time.tzinfo or UTC).timestamp())
        if _TIME_OF_DAY.match(text) and max(times[-2:]) - min(times[-2:]) > _HALF_A_DAY:
            raise InputFileError(
                f"{row.place}: {field} {text.strip()} may be past midnight; give each time its date"
            )
    return times


def _is_day_first(rows: Sequence[Row], field: str) -> bool:
    dates = [(row, m) for row in rows if (m := _DAY_AND_MONTH.match(str(row.values[field])))]
    if any(match[2] == "." or int(match[1]) > 12 for _, match in dates):
        return True
    if not any(int(match[3]) > 12 for _, match in dates):
        # Within one day, either reading gives the same gaps.
        for row, match in dates:
            if match[0].strip() != dates[0][1][0].strip():
                raise InputFileError(
                    f"{row.place}: {match[0]} may have the day or the month first; "
                    "write dates as 2026-01-31"
                )
    return False
