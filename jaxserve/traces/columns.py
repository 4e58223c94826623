"""Which of a trace's columns holds which field."""

import re
from collections.abc import Iterable

from jaxserve.errors import InputFileError
from jaxserve.utils.checks import brief

TIME_FIELDS = {"timestamp": 1, "timestamp_ms": 1, "timestamp_s": 1000}
"""With the milliseconds in each one's unit."""
_FIELDS = ("input_length", "output_length", "hash_ids", "block_size", "prompt", "messages")
_OURS = {name.replace("_", ""): name for name in (*_FIELDS, *TIME_FIELDS)}
# As Azure's and BurstGPT's traces and OpenAI's usage name them.
_OTHERS = {
    **{f"{word}tokens": "input_length" for word in ("context", "request", "prompt", "input")},
    **{f"{w}tokens": "output_length" for w in ("generated", "response", "completion", "output")},
}
_LIKE_BURSTGPT = {"timestamp", "requesttokens", "responsetokens"}

# Columns that we don't read, and that may hold what a trace would otherwise be taken to lack.
_LIKE_A_TIME = re.compile(
    r"^time|^t$| at$|\b(time|timestamp|datetime|date|ts|epoch|arriv\w*|created|start(ed)?"
    r"|sent|received|submitted)\b"
)
_A_DURATION = re.compile(r"\b(response|elapsed|total|processing|wait|queue|latency|duration)\b")
_LIKE_AN_OUTPUT = re.compile(
    r"\b(out|completion|response|reply|gen|decode|new|max).*(tok|len|size)|tok.*(out|gen)"
    r"|^(osl|usage)$"
)


def field_of(name: str) -> str | None:
    return _our_field(name) or _OTHERS.get(_letters(name))


def is_burstgpt(names: Iterable[str]) -> bool:
    return set(map(_letters, names)) >= _LIKE_BURSTGPT | {"logtype"}


def fields_of(names: Iterable[str], place: str) -> list[str | None]:
    """None for a column that isn't read. Our own name for a field wins over another."""
    names = list(names)
    ours = set(map(_our_field, names))
    fields = [field_of(n) if _our_field(n) or field_of(n) not in ours else None for n in names]
    for name, field in zip(names, fields, strict=True):
        if field and fields.count(field) > 1:
            raise InputFileError(f"{place} has {field} twice")
        if field is None and (wanted := _what_it_may_hold(name, fields)):
            raise InputFileError(f"{place} has {brief(name)}: name it {wanted}, or leave it out")
    if is_burstgpt(names) or {"Timestamp", "Request tokens", "Response tokens"} <= set(names):
        return ["timestamp_s" if field == "timestamp" else field for field in fields]
    if set(map(_letters, names)) >= _LIKE_BURSTGPT and "input_length" not in ours:
        raise InputFileError(
            f"{place} is like BurstGPT's, whose times are seconds: "
            "name timestamp either timestamp_s or timestamp_ms"
        )
    return fields


def _what_it_may_hold(name: str, fields: list[str | None]) -> str | None:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:99])).lower()
    is_a_time = _LIKE_A_TIME.search(words) and not _A_DURATION.search(words)
    if is_a_time and not TIME_FIELDS.keys() & fields:
        return "timestamp, or timestamp_s"
    if _LIKE_AN_OUTPUT.search(words) and "output_length" not in fields:
        return "output_length"
    return None


def _our_field(name: str) -> str | None:
    """`Input Length (tokens)` is input_length."""
    letters = _letters(name)
    return None if letters in _OTHERS else _OURS.get(letters.removesuffix("tokens"))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:99].lower())
