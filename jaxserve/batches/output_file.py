"""A batch's results. Each is added as it comes, so the file is also the record of progress."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from jaxserve.batches.input_file import ID_PREFIX, BatchLine
from jaxserve.errors import InputFileError
from jaxserve.utils.checks import require_local

_OPENING = f'{{"id": "{ID_PREFIX}'.encode()


@contextmanager
def open_results(path: Path, lines: Sequence[BatchLine]) -> Iterator["Results"]:
    """With what earlier runs of these lines have left there."""
    require_local(path)
    if path.exists() and not path.is_file():
        raise InputFileError(f"{path} must be a plain file, since a stopped run resumes from it")
    with _explaining_failure(path):
        file = path.open("a+b", buffering=0)
    with file:
        with _explaining_failure(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputFileError(f"another run is writing {path}") from None
            results = Results(path, file, lines)
        yield results


class Results:
    def __init__(self, path: Path, file: BinaryIO, lines: Sequence[BatchLine]) -> None:
        self._path, self._file, self._lines = path, file, lines
        self._places: dict[str, tuple[int, int]] = {}
        """By id, the offset and size of its latest result."""
        self._size = 0
        self.succeeded: set[str] = set()
        self._read_earlier()

    def add(self, line: BatchLine, response: dict[str, Any] | None, error: dict | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        unwritten = text = json.dumps(result).encode() + b"\n"
        with _explaining_failure(self._path):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        self._note(result, len(text))

    def put_in_order(self) -> None:
        """Once every line has a result. The file is replaced whole, or not at all."""
        target = self._path.resolve()
        with (
            _explaining_failure(self._path),
            tempfile.TemporaryDirectory(dir=target.parent) as folder,
        ):
            draft = Path(folder, target.name)
            with draft.open("wb") as ordered:
                for line in self._lines:
                    offset, size = self._places[line.id]
                    ordered.write(os.pread(self._file.fileno(), size, offset))
                ordered.flush()
                os.fsync(ordered.fileno())
            shutil.copymode(target, draft)
            draft.replace(target)

    def _read_earlier(self) -> None:
        """A file with anything of value that this run would drop is refused, and not changed."""
        ids, text = {line.id for line in self._lines}, b"\n"
        with self._path.open("rb") as earlier:
            for number, text in enumerate(earlier, 1):
                result = _as_result(text)
                if result and (result["error"] or result["id"] in ids):
                    self._note(result, len(text) + (not text.endswith(b"\n")))
                elif not text.strip():
                    self._size += len(text) + (not text.endswith(b"\n"))
                elif result is None and _is_cut_short(text):
                    self._file.truncate(self._size)
                    return
                else:
                    what = "the result of another request or model" if result else "not a result"
                    raise InputFileError(
                        f"{self._path} line {number} is {what}: name a new output file"
                    )
        if not text.endswith(b"\n"):
            self._file.write(b"\n")

    def _note(self, result: dict[str, Any], size: int) -> None:
        self._places[result["id"]] = self._size, size
        self._size += size
        if not result["error"]:
            self.succeeded.add(result["id"])


def _as_result(text: bytes) -> dict[str, Any] | None:
    try:
        result = json.loads(text)
        return result if result["id"].startswith(ID_PREFIX) and "error" in result else None
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return None


def _is_cut_short(text: bytes) -> bool:
    """Whether it is the start of a result, as a kill, a full disk or a power cut leaves one."""
    return not text.endswith(b"\n") and _OPENING.startswith(text.rstrip(b"\0")[: len(_OPENING)])


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputFileError(f"can't write {path}: {error.strerror}") from error
