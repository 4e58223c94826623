"""Reads a trace. docs/tuning.md has the format."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxserve.chat.template import render_chat
from jaxserve.errors import InputFileError, RequestError
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.traces.rows import Row, read_rows
from jaxserve.traces.values import count, seconds_from_start
from jaxserve.utils.checks import brief

USUAL_OUTPUT_LENGTH = 256
_MOONCAKE_BLOCK = 512
# A word for a missing value would be one block that unrelated prompts share.
_ID = re.compile(r"(?P<number>-?\d{1,999})(\.0)?|(?!(nan|na|null|none|true|false)$)-?\w+", re.I)


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    place: str
    seconds: float
    input_length: int
    """0 for a text, until it is tokenised."""
    output_length: int | None
    hash_ids: tuple[int | str, ...] = ()
    block_size: int = 0
    prompt: str | None = None
    messages: list[Any] | None = None
    token_ids: list[int] | None = None

    @property
    def has_text(self) -> bool:
        return bool(self.prompt or self.messages)

    @property
    def most_output(self) -> int:
        return USUAL_OUTPUT_LENGTH if self.output_length is None else max(self.output_length, 1)

    @property
    def length(self) -> int:
        return self.input_length + self.most_output


def read_trace(path: Path) -> list[Entry]:
    """In order of arrival."""
    if not (rows := list(read_rows(path))):
        raise InputFileError(f"{path} holds no request")
    entries = list(map(_entry, rows, seconds_from_start(rows)))
    size = _block_size([entry for entry in entries if entry.hash_ids and not entry.block_size])
    entries = [entry if entry.block_size else replace(entry, block_size=size) for entry in entries]
    return sorted(entries, key=lambda entry: entry.seconds)


def tokenise(entry: Entry, tokenizer: Tokenizer) -> Entry:
    try:
        if entry.messages:
            token_ids = tokenizer.encode(render_chat(tokenizer, entry.messages), False, "messages")
        elif entry.prompt:
            token_ids = tokenizer.encode(entry.prompt)
        else:
            return entry
    except RequestError as error:
        raise InputFileError(f"{entry.place}: {error}") from error
    return replace(entry, input_length=len(token_ids), token_ids=token_ids)


def _entry(row: Row, seconds: float) -> Entry:
    entry = Entry(
        place=row.place,
        seconds=seconds,
        input_length=count(row, "input_length", 1) or 0,
        output_length=count(row, "output_length", 0),
        hash_ids=_hash_ids(row),
        block_size=count(row, "block_size", 1) or 0,
        prompt=row.values.get("prompt"),
        messages=_messages(row),
    )
    if not isinstance(entry.prompt, str | None):
        raise InputFileError(f"{row.place}: prompt must be text, not {brief(entry.prompt)}")
    if not (entry.has_text or (entry.input_length and entry.output_length is not None)):
        raise InputFileError(
            f"{row.place} needs input_length and output_length, or prompt, or messages"
        )
    return entry


def _hash_ids(row: Row) -> tuple[int | str, ...]:
    given = row.values.get("hash_ids", [])
    ids = re.findall(r"""[^\s,;|'"()\[\]]+""", given) if isinstance(given, str) else given
    if isinstance(ids, list) and all(found := [_ID.fullmatch(str(i)) for i in ids]):
        return tuple(int(m["number"]) if m["number"] else m[0] for m in found if m)
    raise InputFileError(
        f"{row.place}: hash_ids must be a list of whole numbers, not {brief(given)}"
    )


def _messages(row: Row) -> list[Any] | None:
    messages = row.values.get("messages")
    try:
        messages = json.loads(messages) if isinstance(messages, str) else messages
    except (ValueError, RecursionError) as error:
        raise InputFileError(f"{row.place}: messages is not valid JSON: {error}") from error
    if not isinstance(messages, list | None):
        raise InputFileError(f"{row.place}: messages must be a list, not {brief(messages)}")
    return messages


def _block_size(entries: list[Entry]) -> int:
    """The size at which the ids cover every prompt. Failing that, they may cover only its start."""
    entries = [entry for entry in entries if not entry.has_text]
    for size in (_MOONCAKE_BLOCK, *(2**power for power in range(14))):
        if all(abs(len(entry.hash_ids) * size - entry.input_length) < size for entry in entries):
            return size
    for entry in entries:
        if (len(entry.hash_ids) - 1) * _MOONCAKE_BLOCK >= entry.input_length:
            raise InputFileError(
                f"{entry.place} has {len(entry.hash_ids)} hash_ids for {entry.input_length} "
                "tokens, and no block size suits every line: give a block_size"
            )
    return _MOONCAKE_BLOCK
