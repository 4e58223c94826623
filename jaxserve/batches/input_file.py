"""Reads a batch's requests. A line that is wrong says why, and spoils no other."""

import hashlib
import io
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxserve.errors import InputFileError
from jaxserve.utils.checks import brief

ID_PREFIX = "batch_req_"
URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


@dataclass(frozen=True, kw_only=True)
class BatchLine:
    id: str
    """A hash of the request and the model, by which a later run knows its result."""
    number: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    problem: str | None = None
    """Why it can't be sent."""


def read_batch(path: Path, model: str) -> list[BatchLine]:
    lines: list[BatchLine] = []
    first_lines: dict[str, int] = {}  # By custom_id.
    repeats: Counter[bytes] = Counter()
    for number, text in enumerate(_read_lines(path), 1):
        if not text.strip():
            continue
        record, problem = _parse(text)
        custom_id = record.get("custom_id") if isinstance(record.get("custom_id"), str) else None
        problem = problem or _problem_with(record)
        if custom_id and not problem and first_lines.setdefault(custom_id, number) != number:
            problem = f"custom_id {brief(custom_id)} is on line {first_lines[custom_id]} too"
        # A valid line is known by its meaning, so saving the file another way loses no result.
        content = text if problem else [custom_id, record["url"], record["body"]]
        digest = hashlib.sha256(json.dumps([model, content]).encode()).digest()
        repeats[digest] += 1
        id = ID_PREFIX + hashlib.sha256(b"%b%d" % (digest, repeats[digest])).hexdigest()[:32]
        if problem:
            lines.append(BatchLine(id=id, number=number, custom_id=custom_id, problem=problem))
        else:
            url, body = record["url"], json.dumps(record["body"]).encode()
            lines.append(BatchLine(id=id, number=number, custom_id=custom_id, url=url, body=body))
    if all(line.problem for line in lines):  # Not worth loading a model for.
        first = f" Line {lines[0].number}: {lines[0].problem}" if lines else ""
        raise InputFileError(f"{path} has no valid request, of one JSON object a line.{first}")
    return lines


def _read_lines(path: Path) -> list[str]:
    """A byte that isn't UTF-8 becomes a lone surrogate, so that only its own line fails."""
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        return io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape").readlines()
    except OSError as error:
        raise InputFileError(f"can't read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputFileError(f"{path} is not UTF-8, at byte {error.start}") from error


def _parse(text: str) -> tuple[dict[str, Any], str | None]:
    """The line's object, as far as it can be read, and what is wrong with its syntax."""
    try:
        record = json.loads(text.removeprefix("\ufeff"))  # Joined files have marks within.
        json.dumps(record)  # It may nest less deeply than `loads`.
    except json.JSONDecodeError as error:
        return {}, f"not valid JSON: {error.msg} (column {error.colno})"
    except (ValueError, RecursionError) as error:
        return {}, f"not valid JSON: {error}"
    if not isinstance(record, dict):
        return {}, f"must be a JSON object, not a {type(record).__name__}"
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return record, f"not UTF-8 (column {error.start + 1})"
    return record, None


def _problem_with(record: dict[str, Any]) -> str | None:
    custom_id, method, body = record.get("custom_id"), record.get("method"), record.get("body")
    if not (custom_id and isinstance(custom_id, str)):
        return f"custom_id must be a non-empty string, not {brief(custom_id)}"
    if method not in ("POST", None):
        return f"method must be POST, not {brief(method)}"
    if record.get("url") not in URLS:
        return f"url must be one of {', '.join(URLS)}, not {brief(record.get('url'))}"
    if not isinstance(body, dict):
        return "body must be a JSON object"
    if body.get("stream"):
        return "stream must be false or absent in a batch"
    return None
